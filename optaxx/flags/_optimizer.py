"""DeBERTa's optimizer flags."""

from __future__ import annotations

import argparse
import inspect

import optax

from optaxx._trees import masks
from optaxx.flags import _parsing
from optaxx.flags._parsing import Args, Flag, boolean, one_of, real, whole
from optaxx.recipes import _deberta, _deberta_schedules


def _warmup(value: object) -> float:
    number = real()(value)
    return number if number == -1 else real(at_least=0)(value)


def _pattern(value: object) -> masks.Mask:
    if isinstance(value, list | tuple) and all(isinstance(x, str) for x in value):
        value = "|".join(filter(None, value))
    # An empty pattern would match every path.
    return masks.check("the value", False if isinstance(value, str) and not value else value)


_SCHEDULES = _deberta_schedules.NAMES
_READERS = {
    "learning_rate": (real(at_least=0), "the peak rate"),
    "adam_beta1": (real(at_least=0, below=1), "the first moment's rate"),
    "adam_beta2": (real(at_least=0, below=1), "the second moment's rate"),
    "epsilon": (real(at_least=0), "added to the denominator"),
    "weight_decay": (real(), "decoupled decay"),
    "max_grad_norm": (real(below=None), "the limit of the global norm; 0 for none"),
    "opt_type": (one_of(_deberta.OPT_TYPES), "adam or admax"),
    "with_radam": (boolean, "rectify the rate as RAdam does"),
    "lr_schedule": (one_of(_SCHEDULES), ", ".join(_SCHEDULES)),
    "warmup_proportion": (_warmup, "a share of the run, or from 1 up a number of steps"),
    "lr_schedule_ends": (real(at_least=0), "the last rate, as a share of the peak"),
    "fp16": (boolean, "scale the loss and keep master weights"),
    "loss_scale": (real(above=0), "the first loss scale"),
    "scale_steps": (whole(0), "the scale doubles after more good steps than this"),
    "lookahead_k": (whole(), "lookahead's period; -1 for none"),
    "lookahead_alpha": (real(at_least=0, at_most=1), "the share of a period that is kept"),
    "no_decay": (_pattern, "a pattern for the paths that do not decay, if not biases and norms"),
}
_DEFAULTS = inspect.signature(_deberta.deberta).parameters
_OFF = {"weight_decay": 0, "max_grad_norm": 0, "warmup_proportion": 0}
_FLAGS = {
    name: Flag(read, _DEFAULTS[name].default, text, _OFF.get(name))
    for name, (read, text) in _READERS.items()
}


def add_optimizer_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds DeBERTa's sixteen optimizer flags, and `--no_decay`. See `recipes.deberta`.

    Hyphens may stand for underscores. A boolean flag alone means true, and takes `true`,
    `yes`, `on`, `1` and their opposites in any letter case.

    Args:
        parser: Your own parser.

    Examples:
        >>> add_optimizer_arguments(parser := argparse.ArgumentParser())
        >>> args = parser.parse_args("--fp16 True --opt_type admax --lookahead_k -1".split())
        >>> args.fp16, args.learning_rate
        (True, 5e-05)
    """
    _parsing.add(parser, "optimizer", _FLAGS)


def optimizer_from_args(
    args: Args, total_steps: int, *, accumulation_steps: int = 1
) -> optax.GradientTransformationExtraArgs:
    """Builds `recipes.deberta` from parsed arguments or a config.

    Args:
        args: A namespace from a parser that has these flags, or a mapping that has nothing else.
            Values may be strings. A flag that is missing or `None` takes its default, but `None`
            raises where it could also mean off, as for `max_grad_norm`.
        total_steps: The updates in the run.
        accumulation_steps: Average this many calls' gradients into one update.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: For a bad value, or a key that is not a flag.
        TypeError: If `args` has none of the flags, as when an empty file was loaded as `None`.

    Examples:
        >>> tx = optimizer_from_args({"learning_rate": "5e-5", "fp16": "yes"}, 1000)
    """
    settings = _parsing.read(args, _FLAGS)
    return _deberta.deberta(total_steps, accumulation_steps=accumulation_steps, **vars(settings))
