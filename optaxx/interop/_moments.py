"""Finding and setting the moments and step counts in any chain, ours or stock optax's."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_choice
from optaxx._dtypes import shape_of
from optaxx._precision.storage import formats
from optaxx._sparse.deferred import backlog
from optaxx._state import base, classes, search
from optaxx._state.classes.sparse import Settled
from optaxx._state.optax_traits import ADAM_FAMILY
from optaxx._state.traits import Does
from optaxx._trees import flax_boxes, paths
from optaxx._types import Shape, T, Tree
from optaxx.interop import _fitting
from optaxx.interop._arrays import placed_like
from optaxx.interop._conventions import MOMENTS, ROW_WISE
from optaxx.interop._steps import Betas


class Moments(NamedTuple):
    """What a rule keeps for one parameter."""

    rule: str
    arrays: dict[str, jax.Array]  # By slot.
    count: jax.Array | None
    betas: Betas
    rate: float | None  # Of the last step, if the state shows it.
    momentum: float | None  # If it is known.
    shape: Shape  # Of the parameter.

    @property
    def first(self) -> jax.Array:
        return next(iter(self.arrays.values()))


def needs_a_typical_start(rule: str | None, slot: str, step: int) -> bool:
    """Whether a slot that starts at zero on this step would give steps that are too large.

    Adam corrects its moments by a step count that all the weights share.
    """
    return slot == "nu" and rule in ("adam", "radam", ADAM_FAMILY) and step > 0


def typical(second_moments: Iterable[np.ndarray]) -> float:
    """Returns the second moment from which a weight starts if it joins late: the largest mean."""
    means = [abs(x).astype(float).mean() for x in second_moments if x.size]
    return max(means, default=0.0)


def find(
    opt_state: Tree,
    weights: Mapping[str, jax.Array],
    rule: str | None,
    betas: Betas,
    momentum: float | None,
) -> dict[str, Moments]:
    """Returns the moments of each parameter that has any, by path."""
    stock_rule = check_choice("rule", rule or "adam", ("adam", "adamax", "radam"))
    out = {}
    for found in search.find(opt_state):
        kind = search.traits_of(found.state).moments
        if kind is None:
            continue
        fields = paths.fields_of(found.state)
        by_slot = {slot: formats.decoded(found.state, slot) for slot in MOMENTS if slot in fields}
        own_betas = _injected(found, "b1", "b2") or betas
        if "betas" in fields:
            own_betas = abs(np.asarray(fields["betas"])).tolist()
        (own_momentum,) = _injected(found, "momentum") or [momentum]
        if isinstance(found.state, classes.MuonState):
            own_momentum = float(found.state.beta)
        last_rate = _last_rate(found)

        for path in next(iter(by_slot.values())):
            if path in out:
                raise ValueError(f"Two rules keep moments for {path!r}; the other side has one.")
            if path not in weights:
                raise ValueError(f"opt_state has moments for {path!r}, which is not in params.")
            arrays = {slot: by_path[path] for slot, by_path in by_slot.items()}
            shape = shape_of(weights[path])
            name = stock_rule if kind == ADAM_FAMILY else kind
            if kind == "adagrad" and len(shape) > arrays["sum_of_squares"].ndim:
                name = ROW_WISE
            out[path] = Moments(
                rule=name,
                arrays=arrays,
                count=cast(jax.Array | None, fields.get("count")),
                betas=own_betas,
                rate=last_rate,
                momentum=own_momentum,
                shape=shape,
            )
    if not out:
        raise ValueError(
            "opt_state has no state of momentum, Adam, Adamax, RAdam, LAMB, Adagrad or Muon."
        )
    return out


def _injected(rule: search.Found[tuple[Tree, ...]], *names: str) -> list[float] | None:
    """Returns these settings of a rule, if `inject_hyperparams` keeps them."""
    for state in reversed(rule.around()):
        settings = getattr(state, "hyperparams", {})
        if all(np.size(settings.get(name, ())) == 1 for name in names):
            return [float(settings[name]) for name in names]
    return None


def _last_rate(rule: search.Found[tuple[Tree, ...]]) -> float | None:
    """Returns the rate of a rule's last step, or NaN for a stock schedule, which shows none."""
    later = [x.state for x in search.find((rule.state, *reversed(rule.later())))]
    for state in [*later, *reversed(rule.around())]:
        shown = search.traits_of(state).metrics()
        if "learning_rate" in shown:
            return float(shown["learning_rate"])
        if isinstance(state, optax.ScaleByScheduleState):
            return math.nan
    return None


def other_state(opt_state: Tree, *, scaler: bool, everything: bool) -> list[str]:
    """Returns, in words, the state that no convention holds: that of other rules, or all of it."""
    found = []
    for state, _ in search.find(opt_state):
        traits = search.traits_of(state)
        goes_into_the_scaler = scaler and traits.does & Does.ADAPTS_SCALE
        if everything and traits.keeps and not goes_into_the_scaler:
            found.append(traits.keeps)
        elif _is_another_rule(state):
            found.append(type(state).__name__)
    return list(dict.fromkeys(found))


def _is_another_rule(state: Tree) -> bool:
    """Whether a state is that of a rule with no convention, and holds more than a count."""
    traits = search.traits_of(state)
    is_a_rule = paths.is_state(state) and traits.does & (Does.KEEPS_GRADIENTS | Does.UNKNOWN)
    if not is_a_rule or traits.moments or traits.does & Does.PERIODIC:
        return False
    for name, field in paths.fields_of(state).items():
        if name not in traits.steps and not paths.has_state(field) and jax.tree.leaves(field):
            return True
    return False


def require_settled(opt_state: Tree) -> None:
    """Raises if the state holds work that another framework has no place for."""
    for state, _ in search.find(opt_state, classes.DEFERRED):
        if state.settled().count() != state.rate_state.count:
            raise ValueError("Some rows are behind: call catch_up(params, opt_state) first.")
    for state, _ in search.find(opt_state, (optax.MultiStepsState, classes.AccumulateState)):
        if state[0]:  # The microbatches so far.
            raise ValueError("The state is in mid-accumulation: export after an update.")


def replace(opt_state: T, new: dict[str, dict[str, np.ndarray]]) -> T:
    """Returns `opt_state` with the moments `new[path][slot]`."""

    def fill(field: search.Field) -> Tree:
        state, slot, tree = field
        if slot not in MOMENTS or not search.traits_of(state).moments:
            return tree
        is_int8 = isinstance(tree, classes.Quantized)
        values = {path: new[path][slot] for path in paths.named(tree.codes if is_int8 else tree)}
        if not is_int8:
            return _filled(tree, values)

        codec = formats.codec_for(state, slot)
        scales = {}
        for path, old_scales in paths.named(tree.scales).items():
            values[path], scales[path] = _fitting.encoded(values[path], old_scales.ndim, codec)
        return classes.Quantized(_filled(tree.codes, values), _filled(tree.scales, scales))

    return flax_boxes.rebox(search.map_fields(fill, flax_boxes.unbox(opt_state)), opt_state)


def set_step(opt_state: T, step: int, schedule_step: int) -> T:
    """Returns `opt_state` with every count of steps set. `step` is for the moments' own counts."""

    def with_counts(state: tuple[Tree, ...]) -> tuple[Tree, ...]:
        traits = search.traits_of(state)
        if not traits.steps:
            return state
        fields = paths.fields_of(state)
        for name in traits.steps:
            count = step if name == "count" and traits.moments else schedule_step
            fields[name] = _full_of(count, fields[name])
        return base.rebuilt(state, fields.values())

    def with_no_backlog(state: backlog.State) -> backlog.State:
        no_steps = np.asarray(state.ring)[int(state.rate_state.count) % backlog.RING]
        settled_at = np.asarray(Settled.at(jnp.int32(schedule_step)).stored)
        return state._replace(
            ring=placed_like(np.broadcast_to(no_steps, state.ring.shape), state.ring),
            settled_at=placed_like(settled_at, state.settled_at),
        )

    opt_state = search.rewrite(opt_state, classes.DEFERRED, with_no_backlog)
    return search.rewrite(opt_state, tuple, with_counts)


def _full_of(count: int, tree: Tree) -> Tree:
    return jax.tree.map(lambda x: placed_like(np.full(x.shape, count), x), tree)


def _filled(tree: Tree, new: Mapping[str, ArrayLike]) -> Tree:
    arrays = {k: placed_like(np.asarray(new[k]), x) for k, x in paths.named(tree).items()}
    return paths.updated(tree, arrays)
