"""Parameter groups, with inherited settings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_number
from optaxx._dtypes import is_float, is_float8, shape_of
from optaxx._groups.freezing import no_step
from optaxx._groups.partition import partition
from optaxx._precision.storage.rounded_updates import followed_by
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import DEFERRED, FrozenState, LayerRatesState, PruneState
from optaxx._state.wrapping import (
    Optimizer,
    Transformation,
    Update,
    as_inner,
    as_transformation,
    transformation,
)
from optaxx._tables.arithmetic import scaled
from optaxx._trees import masks, paths, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Schedule, Tree

Settings = Mapping[str, object]
_Known = Mapping[str, inspect.Parameter]

_OWN_KEYS = ("mask", "lr_scale", "frozen")
# The labels are saved with the state.
_DEFAULTS = "defaults"


def param_groups(
    optimizer: Callable[..., Optimizer], groups: Sequence[Settings], **defaults: object
) -> optax.GradientTransformationExtraArgs:
    """One optimizer with different settings for different leaves.

    A leaf belongs to the first group whose mask selects it, and otherwise takes the
    defaults. A frozen group neither moves nor decays, and has no state. Its gradients still
    count in a clip or an overflow check outside; to leave them out, use `train_only`. A
    clip inside `optimizer` takes each group's norm separately.

    `metrics` shows the rates as `learning_rate/defaults`, `learning_rate/group0` and so on. Tracing
    takes time in proportion to groups times leaves.

    Args:
        optimizer: A function from settings to a transformation, ours or optax's.
        groups: Each has a `"mask"`, and either `"frozen": True` or any of `optimizer`'s
            settings and `"lr_scale"`, which multiplies each of its rates or schedules. For
            stacked leaves it may be a sequence, with a factor for each layer, also in `per_layer`.
        **defaults: The settings that groups inherit. A `mask` here goes to `optimizer`.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: For an unknown key, or in `init` for a group that gets no leaf.

    Examples:
        >>> groups = [{"mask": "bias", "lr_scale": 0.5}, {"mask": "embed", "frozen": True}]
        >>> tx = param_groups(optaxx.sgd, groups, learning_rate=1.0)
        >>> w = {"bias": 1.0, "embed": 1.0, "kernel": 1.0}
        >>> print(*tx.update(w, tx.init(w))[0].values())
        -0.5 -0.0 -1.0
    """
    if not callable(optimizer):
        raise TypeError("optimizer must be a factory, such as adam rather than adam().")
    known = inspect.signature(optimizer).parameters
    _check_keys("defaults", defaults, known, ())
    made = {_DEFAULTS: optimizer(**defaults)}
    for i, group in enumerate(groups):
        made[f"group{i}"] = _for_group(f"groups[{i}]", group, optimizer, defaults, known)
    transforms = {label: as_inner("optimizer()", tx) for label, tx in made.items()}

    def members(tree: Tree) -> dict[str, list[int]]:
        """Returns the places of each group's leaves."""
        leaves = paths.flatten(tree)
        has_weights = any(is_float(x) for _, x in leaves)
        # Under `per_layer`, a group's leaves may all be in another part of the model.
        is_a_part = len(paths.flatten(tree, hidden=True)) > len(leaves)
        found: dict[str, list[int]] = {label: [] for label in transforms}
        free = list(range(len(leaves)))
        for i, group in enumerate(groups if has_weights else ()):
            chosen = masks.select_among(f"groups[{i}]['mask']", group["mask"], tree, leaves)
            own = [place for place in free if chosen[place] and is_float(leaves[place][1])]
            if not own and not is_a_part:
                raise ValueError(
                    f"groups[{i}] gets no leaf. A leaf joins only the first group that selects it."
                )
            found[f"group{i}"] = own
            free = sorted(set(free).difference(own))
        found[_DEFAULTS] = free
        return found

    return partition(transforms, members, "param_groups")


def _for_group(
    name: str,
    group: Settings,
    optimizer: Callable[..., Optimizer],
    defaults: Settings,
    known: _Known,
) -> Optimizer:
    """Checks a group's settings, and returns its optimizer."""
    if not isinstance(group, Mapping) or group.get("mask") is None:
        raise ValueError(f"{name} must be a mapping with a 'mask', got {group!r}.")
    masks.check(f"{name}['mask']", group["mask"])
    _check_keys(name, group, known, _OWN_KEYS)

    if group.get("frozen"):
        unused = sorted(group.keys() - {"mask", "frozen"})
        if unused:
            raise ValueError(f"{name} is frozen, so {paths.preview(unused)} has no effect.")
        return _frozen()

    has_a_scale_for_each_layer = np.ndim(cast(ArrayLike, group.get("lr_scale", 1))) > 0
    if not has_a_scale_for_each_layer:
        return optimizer(**_settings(name, group, defaults, known))
    unscaled = {key: value for key, value in group.items() if key != "lr_scale"}
    tx = as_transformation("optimizer()", optimizer(**_settings(name, unscaled, defaults, known)))
    return _by_layer(tx, f"{name}['lr_scale']", group["lr_scale"])


def _check_keys(name: str, settings: Settings, known: _Known, own: Sequence[str]) -> None:
    if any(p.kind is p.VAR_KEYWORD for p in known.values()):
        return  # The factory will judge them.
    unknown = [key for key in settings if key not in known and key not in own]
    if unknown:
        raise ValueError(
            f"{name} has the unknown key {paths.preview(unknown)}. "
            f"The keys are {list(dict.fromkeys([*own, *known]))}."
        )


def _settings(name: str, group: Settings, defaults: Settings, known: _Known) -> Settings:
    """Returns the arguments of a group's optimizer."""
    settings = {**defaults, **{key: x for key, x in group.items() if key not in _OWN_KEYS}}
    if "lr_scale" not in group:
        return settings

    # An optimizer may have several rates, as `muon` has `adam_learning_rate`.
    built_in = {key: parameter.default for key, parameter in known.items()}
    rates = {}
    for key, value in (built_in | settings).items():
        is_set = value is not None and value is not inspect.Parameter.empty
        is_set &= not isinstance(value, bool)  # Such as `scale_by_learning_rate=True`.
        if is_set and (key == "learning_rate" or key.endswith("_learning_rate")):
            rates[key] = cast(Schedule | Scalar, value)
    if not rates:
        raise ValueError(f"{name} has an lr_scale, but there is no learning_rate.")
    scale = check_number(f"{name}['lr_scale']", group["lr_scale"], at_least=0)
    return settings | {key: _scaled(rate, scale) for key, rate in rates.items()}


def _scaled(rate: Schedule | Scalar, scale: Scalar) -> Schedule | Scalar:
    if callable(rate):
        return lambda count: scale * rate(count)
    return scale * rate


def _by_layer(tx: Transformation, name: str, scales: object) -> Transformation:
    """Returns `tx`, with its updates scaled along the first axis."""
    if not isinstance(scales, jax.Array):
        scales = [check_number(name, x, at_least=0) for x in cast(Sequence[object], scales)]
    factors = jnp.asarray(scales, float)

    def multiply(
        updates: Tree, state: LayerRatesState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LayerRatesState]:
        steps = Leaves(updates)
        is_this_layer = cast(jax.Array | None, extra.get("is_this_layer"))  # From `per_layer`.
        for path, x in zip(steps.names, steps, strict=True):
            shape = shape_of(x) if is_this_layer is None else is_this_layer.shape + shape_of(x)
            if shape[:1] != factors.shape:
                raise ValueError(
                    f"{name} has shape {factors.shape}, but {path!r} has shape {shape}. It needs "
                    "one factor for each layer, along the first axis."
                )
        if is_this_layer is None:
            return steps.replace(stacked_layers.times(x, factors) for x in steps), state
        return steps.replace(scaled(x, factors[is_this_layer.argmax()]) for x in steps), state

    by_layer = as_inner(name, transformation(lambda _: LayerRatesState(), multiply, "lr_scale"))
    both = as_inner(name, followed_by(as_inner(name, tx), by_layer, "lr_scale"))

    def init(params: Tree) -> Tree:
        return check_order(both.init(params), using=(*DEFERRED, PruneState))

    return transformation(init, cast(Update[Tree], both.update))


def _frozen() -> optax.GradientTransformation:
    def update(
        updates: Tree, state: FrozenState, params: Tree = None, **extra: object
    ) -> tuple[Tree, FrozenState]:
        grads = Leaves(updates)
        pairs = zip(grads, grads if params is None else grads.matching(params), strict=True)
        return grads.replace(no_step(w if is_float8(w) else g) for g, w in pairs), state

    return transformation(lambda params: FrozenState(), update, "frozen")
