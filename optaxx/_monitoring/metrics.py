"""Reading an optimizer's state."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxx._state import base, classes, search, steps
from optaxx._state.base import check_state
from optaxx._state.traits import Does
from optaxx._trees import norms, paths
from optaxx._trees.leaves import as_dict
from optaxx._types import Tree

_Found = search.Found[tuple[Tree, ...]]


def metrics(opt_state: Tree) -> dict[str, jax.Array]:
    """The optimizer's scalars that are worth logging. It works under `jit`.

    | Key | Meaning |
    |---|---|
    | `step` | The number of steps applied, not counting skipped ones |
    | `learning_rate` | The rate of the last applied step, times any further rate or plateau |
    | `plateau_scale` | The scale of `scale_on_plateau` |
    | `sparsity` | The pruned share of the leaves that `prune` covers |
    | `grad_norm` | The last gradient's norm, unscaled and before clipping |
    | `microbatches` | How many `accumulate` has in its window so far |
    | `loss_scale` | The scale for the next step |
    | `skipped` | Whether the last step was skipped for an overflow |
    | `skipped_steps` | The number of steps skipped for an overflow |
    | `spike` | Whether `skip_spikes` skipped the last step |
    | `skipped_spikes` | The number of steps that it has skipped |
    | `stuck_steps` | Overflows in a row at `min_scale`: the run has diverged |
    | `stale_rows` | Gradient rows so far that missed their `catch_up`; it should stay 0 |
    | `steps_behind` | Steps since a full `catch_up`; read the weights only at 0 |

    A key is true or absent. What holds for only one group of the parameters has that group's label,
    as in `learning_rate/table`. There is no `learning_rate` if the state hides a factor, as when a
    stock schedule or a stateless link follows the rate. There is no `grad_norm` unless a guard or
    our `clip_by_global_norm` sees the gradient first. With accumulation, it is the norm that the
    clip saw, or else that of the last microbatch.

    Args:
        opt_state: The state of the whole optimizer.

    Returns:
        A dictionary of scalars, with those keys that apply.

    Examples:
        >>> print(*metrics(optaxx.skip_nonfinite(optaxx.adam()).init(jnp.ones(1))))
        grad_norm learning_rate skipped skipped_steps step
    """
    check_state(opt_state)
    states = [found for found in search.find(opt_state) if paths.is_state(found.state)]
    out: dict[str, jax.Array] = {}
    for found in states:
        for key, value in search.traits_of(found.state).metrics().items():
            if key == "stale_rows":
                out[key] = out.get(key, 0) + value
            elif key == "steps_behind":
                out[key] = jnp.maximum(out.get(key, 0), value)
            elif key not in ("step", "learning_rate", "grad_norm"):
                out.setdefault(_key(key, _group(found)), value)
    if "spike" in out and "skipped" in out:  # An overflow puts the last step's flag back.
        out["spike"] &= ~out["skipped"]

    out |= _steps(opt_state, states)
    out |= _rates(states)
    out |= _norms(states)
    prunes = search.find(opt_state, classes.PruneState)
    pruned = jax.tree.leaves([found.state.pruned for found in prunes])
    if pruned:
        count = sum(norms.over_shards(x.sum(dtype=jnp.uint32).astype(jnp.float32)) for x in pruned)
        out["sparsity"] = jnp.asarray(count) / float(sum(map(norms.global_size, pruned)))
    return dict(sorted(out.items()))


def _group(found: _Found) -> paths.Path:
    """Returns the labels of the groups that a state is in, outermost first.

    A group that `optax.masked` makes has no label, and goes by its place in its chain.
    """
    labels: paths.Path = ()
    parent = None
    parent_place = 0
    for node, place in found.route:
        if isinstance(node, optax.MaskedState) and type(parent) is not dict:
            labels += (str(parent_place if type(parent) is tuple else 0),)
        if type(node) in (dict, list):
            children = paths.children(node)
            if sum(paths.has_state(child) for _, child in children) > 1:
                labels += children[place][0]
        parent = node
        parent_place = place
    return labels


def _key(name: str, group: paths.Path) -> str:
    return "/".join((name, *group))


def _covers(outer: paths.Path, inner: paths.Path) -> bool:
    return inner[: len(outer)] == outer


def _steps(opt_state: Tree, states: list[_Found]) -> dict[str, jax.Array]:
    """Returns one count, unless the groups may take their steps on different calls."""
    counts = []
    for found in states:
        shown = search.traits_of(found.state).metrics()
        if "step" in shown:
            counts.append((found, shown["step"]))

    out = {}
    are_several_optimizers = type(opt_state) in (dict, list)
    is_separate = are_several_optimizers or steps.has_a_partial_gate(opt_state)
    for found, count in counts or _stock_counts(states):
        out.setdefault(_key("step", _group(found) if is_separate else ()), count)
    return out


class _Factor(NamedTuple):
    """Something that multiplies the steps of a group."""

    group: paths.Path
    value: jax.Array | None  # `None` if the state does not show it.
    is_a_rate: bool = False


def _factors(states: list[_Found]) -> list[_Factor]:
    factors = []
    rates: list[_Found] = []
    for found in states:
        state = found.state
        group = _group(found)
        traits = search.traits_of(state)
        shown = traits.metrics()
        if "learning_rate" in shown:
            factors.append(_Factor(group, shown["learning_rate"], is_a_rate=True))
            rates.append(found)
        elif isinstance(state, classes.PlateauState | optax.contrib.ReduceLROnPlateauState):
            factors.append(_Factor(group, jnp.asarray(state.scale)))
        elif isinstance(state, optax.ScaleByScheduleState | classes.LayerRatesState):
            factors.append(_Factor(group, None))
        elif traits.does & Does.UNKNOWN:  # As `optax.scale` is, which has no state.
            for rate in rates:
                is_inside_it = any(node is rate.state for node in found.around())
                if not is_inside_it and _covers(group, _group(rate)):
                    factors.append(_Factor(_group(rate), None))
                elif not is_inside_it and _covers(_group(rate), group):
                    factors.append(_Factor(group, None))
    return factors


def _rates(states: list[_Found]) -> dict[str, jax.Array]:
    """Returns the product of the factors on each group's steps, where all of them are known."""
    factors = _factors(states)
    groups = {factor.group for factor in factors}
    rates = {}
    for group in groups:
        own = [factor for factor in factors if _covers(factor.group, group)]
        values = [factor.value for factor in own if factor.value is not None]
        is_divided = any(other != group and _covers(group, other) for other in groups)
        if len(values) == len(own) and any(x.is_a_rate for x in own) and not is_divided:
            rates[_key("learning_rate", group)] = functools.reduce(operator.mul, values)
    return rates


def _norms(states: list[_Found]) -> dict[str, jax.Array]:
    """Returns the norms that were taken of a gradient as the optimizer was given it."""
    out = {}
    for place, found in enumerate(states):
        norm = search.traits_of(found.state).metrics().get("grad_norm")
        is_of_each_layer = any(isinstance(node, classes.StackState) for node in found.around())
        if norm is None or is_of_each_layer or found.earlier():
            continue
        for later in states[place:]:
            if isinstance(later.state, classes.StaticScaleState):
                norm = norm / later.state.loss_scale

        # Outside a window, the overflow check measures one microbatch. A clip inside sees the mean.
        key = _key("grad_norm", _group(found))
        if key not in out or found.is_inside(Does.WINDOW):
            out[key] = norm
    return out


def _stock_counts(states: list[_Found]) -> list[tuple[_Found, jax.Array]]:
    """Returns the step counts of optax's rules, and then those of its schedules and wrappers."""
    of_rules = []
    of_others = []
    for found in states:
        if base.is_ours(found.state):
            continue
        traits = search.traits_of(found.state)
        counts = of_rules if traits.does & (Does.KEEPS_GRADIENTS | Does.UNKNOWN) else of_others
        counts.extend((found, getattr(found.state, field)) for field in traits.steps)
    return of_rules + of_others


def trust_ratios(opt_state: Tree) -> dict[str, jax.Array]:
    """The trust ratio of each adapted leaf on the last step, by path.

    Args:
        opt_state: The state of a chain with `lamb` or `scale_by_trust_ratio` in it.

    Returns:
        A dictionary of scalars. A stacked leaf has one ratio for each layer.

    Raises:
        ValueError: If it has neither.

    Examples:
        >>> tx, w = optaxx.lamb(), {"kernel": jnp.array([2.0])}
        >>> print(trust_ratios(tx.update(w, tx.init(w), w)[1])["kernel"].round(3))
        2.0
    """
    check_state(opt_state)
    found = [f.state.trust_ratios for f in search.find(opt_state, classes.TrustRatioState)]
    if not found:
        raise ValueError("opt_state has no lamb or scale_by_trust_ratio in it.")
    return {k: v for ratios in found for k, v in as_dict(ratios).items()}
