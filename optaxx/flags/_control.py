"""pytorch_translate's flags for pruning, shrinking the rate and stopping."""

from __future__ import annotations

import argparse
import dataclasses
import re
from typing import TypeVar

import jax
import optax

from optaxx._monitoring.plateau import Plateau, scale_on_plateau
from optaxx._monitoring.stopping import EarlyStopping
from optaxx._precision.storage.rounded_updates import followed_by
from optaxx._state.wrapping import as_inner
from optaxx._trees import masks, paths
from optaxx._trees.masks import Mask
from optaxx._types import Tree
from optaxx._weights.pruning import prune
from optaxx.flags import _parsing
from optaxx.flags._parsing import Args, Flag, boolean, real, whole

_Number = TypeVar("_Number", int, float)


def _percentile(value: object) -> int:
    return whole()(real(below=100)(value))


_FLAGS = {
    "stop-time-hr": Flag(real(), -1.0, "stop after this many hours; negative for never"),
    "stop-no-best-validate-loss": Flag(
        whole(), -1, "stop after more validations than this with no better loss"
    ),
    "stop-no-best-bleu-eval": Flag(
        whole(), -1, "stop after more evaluations than this with no better BLEU"
    ),
    "shrink-lr-no-best-tune-loss": Flag(
        whole(),
        5,
        "shrink the rate after more validations than this with no better loss; 0 for never",
        off=0,
    ),
    "lr-shrink": Flag(real(above=0, at_most=1), 0.1, "the factor by which the rate shrinks"),
    "pruning-percentile": Flag(_percentile, 0, "the percentage of weights to prune"),
    "parameters-to-prune": Flag(str, "all", "all, embed, lstm, or any part of a path"),
    "loss-beam": Flag(whole(0), 0, "the beam of a sequence loss; 0 for the usual beam"),
    "disable-eval-bleu": Flag(boolean, False, "do not evaluate BLEU, or stop by it"),
    "local-num-gpus": Flag(whole(0), None, "how many local devices to use (default: all)"),
}

# The original's substring, and then what Flax calls the same weights.
_KINDS = {
    "all": r"weight|(kernel|embedding)$",
    "embed": r"embed_tokens|(^|\.)embedding$",
    "lstm": r"weight_|(^|\.)([ih][ifgo]_?|dense_[ih])\.kernel$",
}


@dataclasses.dataclass(frozen=True)
class Control:
    """What the flags ask for, as pieces for your own loop.

    Attributes:
        stopping: The three stopping rules.
        plateau: Shrinks the rate. `report` validation losses to it.
        devices: The local devices to use.
        eval_bleu: Whether to evaluate BLEU.
        loss_beam: The beam of a sequence loss, or `None` for the usual beam.
    """

    stopping: EarlyStopping
    plateau: Plateau
    devices: list[jax.Device]  # pyright: ignore[reportInvalidTypeForm]
    eval_bleu: bool
    loss_beam: int | None
    _percentile: int
    _mask: Mask

    def wrap(
        self, optimizer: optax.GradientTransformation
    ) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer with the plateau and any pruning. A loss scale goes outside."""
        plateau = as_inner("plateau", self.plateau)
        tx = followed_by(as_inner("optimizer", optimizer), plateau, "scale_on_plateau")
        return prune(tx, self._percentile, mask=self._mask) if self._percentile > 0 else tx


def add_control_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds pytorch_translate's nine flags for training control, and `--lr-shrink`.

    Args:
        parser: Your own parser.

    Examples:
        >>> add_control_arguments(parser := argparse.ArgumentParser())
        >>> parser.parse_args(["--stop-time-hr", "2"]).stop_time_hr
        2.0
    """
    _parsing.add(parser, "training control", _FLAGS)


def control_from_args(args: Args) -> Control:
    """Builds the pieces that the control flags describe.

    They are tested against recorded runs of pytorch_translate's loop, and depart from it in these
    ways:

    - A loss of NaN is never the best.
    - A shrunken rate lasts, and multiplies the schedule. It may shrink at the end of an epoch,
      unless you report with `may_shrink=False`.
    - The BLEU flags work as in the original's earlier commits.
    - Weights to prune are also found by Flax's and Equinox's names, or by any substring. Their
      masks are saved in the state, and a tensor that is all zeros is spared.
    - `--local-num-gpus` picks local devices of any kind, and 0 means one.

    Args:
        args: A namespace or a mapping, as for `optimizer_from_args`.

    Returns:
        The stopping rules, the plateau and the other pieces, as a `Control`.

    Raises:
        ValueError: For a bad value, a key that is not a flag, or more devices than there are.

    Examples:
        >>> control = control_from_args({"pruning-percentile": 50, "stop-time-hr": 2})
        >>> tx = control.wrap(optaxx.adam())
        >>> control.stopping
        EarlyStopping(max_hours=2.0, loss_patience=None, score_patience=None, min_delta=0.0)
    """
    a = _parsing.read(args, _FLAGS)

    def limit(value: _Number, lowest: int = 0) -> _Number | None:
        return value if value >= lowest else None

    return Control(
        stopping=EarlyStopping(
            max_hours=limit(a.stop_time_hr),
            loss_patience=limit(a.stop_no_best_validate_loss),
            score_patience=None if a.disable_eval_bleu else limit(a.stop_no_best_bleu_eval),
        ),
        plateau=scale_on_plateau(limit(a.shrink_lr_no_best_tune_loss, 1), a.lr_shrink),
        devices=_devices(a.local_num_gpus),
        eval_bleu=not a.disable_eval_bleu,
        loss_beam=limit(a.loss_beam, 1),
        _percentile=a.pruning_percentile,
        _mask=_prunable(a.parameters_to_prune),
    )


def _devices(wanted: int | None) -> list[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    devices = jax.local_devices()
    if wanted is not None and wanted > len(devices):
        raise ValueError(
            f"--local-num-gpus is {wanted}, but JAX has only {len(devices)} local "
            f"{devices[0].platform} device(s). For more on a CPU, set JAX_NUM_CPU_DEVICES."
        )
    return devices if wanted is None else devices[: max(wanted, 1)]


def _prunable(kind: str) -> Mask:
    def mask(params: Tree) -> Tree:
        pattern = _KINDS.get(kind.lower(), re.escape(kind))
        tables = paths.equinox_layers(params, "Embedding") if kind.lower() == "embed" else ()
        flags = [
            path[:-1] in tables or bool(re.search(pattern, paths.dotted(path)))
            for path, _ in paths.flatten(params)
        ]
        if not any(flags):
            names = paths.preview(paths.named(params))
            raise ValueError(f"--parameters-to-prune {kind} matches none of {names}.")
        return masks.as_tree(flags, params)

    return mask
