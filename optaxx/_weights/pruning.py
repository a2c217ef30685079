"""Magnitude pruning."""

from __future__ import annotations

import re
from collections.abc import Sequence

import jax
import jax.core
import jax.numpy as jnp
import optax

from optaxx._arguments import check_integer, check_number
from optaxx._backends import cpu, meshes
from optaxx._backends.eager_cond import either
from optaxx._dtypes import widen
from optaxx._state import search, steps
from optaxx._state.base import check_state, require_parameters
from optaxx._state.checks import link_order
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import PruneState
from optaxx._state.gathered import dense
from optaxx._state.hints import afresh, weight_rows
from optaxx._state.placement import init_at_once
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables import map_rows
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import masks, paths, stacked_layers
from optaxx._trees.leaves import Leaves, per_weight
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, T, Tree
from optaxx._weights.percentile import threshold

_BIASES_AND_SCALES = r"(?i)bias$|scale$|norm\w*\.weight$"
_Masks = dict[int, jax.Array]


def prune(
    inner: optax.GradientTransformation | optax.MultiSteps,
    percentile: optax.ScalarOrSchedule,
    *,
    mask: Mask = None,
    per_tensor: bool = False,
    period: int | jax.Array = 100,
    stacked: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Holds the smallest weights at exactly zero.

    ```
    pruned = abs(weights) < percentile of all the masked leaves' magnitudes
    ```

    Ties at the threshold survive, and gradients and moments are not masked. A leaf that is all
    zeros, as a new adapter is, is spared.

    The masks are taken in `init`, and `apply_pruning` applies them at once. Unless it has, the
    first step takes them again, so the weights may be loaded in between. A sparse step
    reaches only some rows, so there call `apply_pruning`, which raises if the weights are new.

    With a schedule (or an array, which may change) the masks grow every `period` steps, as
    in Zhu and Gupta, 2017; a pruned weight never returns. That can reach any row, so sparse
    updates then come out dense.

    The threshold is exact, and takes 31 counting passes with no sort.

    Paper: Han et al., [Weights and Connections](https://arxiv.org/abs/1506.02626), 2015.

    Args:
        inner: A whole optimizer, learning rate included.
        percentile: In [0, 100), or a schedule of such values.
        mask: The leaves to prune; by default those with two or more dimensions, less any that are
            named as biases and scales are.
        per_tensor: Give each leaf its own threshold.
        period: The steps between mask updates, under a schedule.
        stacked: The leaves whose first axis counts layers. Each layer is taken as a tensor, so
            by default stacked biases are spared.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, no leaf is selected, or `inner` holds an
            overflow check or `deferred_momentum`.

    Examples:
        >>> tx, w = prune(optaxx.sgd(1.0), 50), jnp.array([[4.0, -1.0], [2.0, 3.0]])
        >>> print(apply_pruning(w, tx.init(w)).ravel())
        [4. 0. 0. 3.]
    """
    checked = as_inner("inner", inner)
    mask = masks.check("mask", mask)
    period = check_integer("period", period, at_least=1)
    stacked = masks.check("stacked", stacked)
    gradual = callable(percentile) or isinstance(percentile, jax.Array)

    def percentile_at(count: jax.Array | int) -> Scalar:
        value = percentile(count) if callable(percentile) else percentile
        return check_number("percentile", value, at_least=0, below=100)

    percentile_at(0)

    def ranked(leaves: Leaves, pruned: Sequence[jax.Array | None]) -> _Masks:
        """Returns the masks that can change, by the place of their leaf."""
        found = {}
        for i, (name, is_pruned) in enumerate(zip(leaves.names, pruned, strict=True)):
            is_spared = mask is None and re.search(_BIASES_AND_SCALES, name)
            if is_pruned is not None and not is_spared:
                found[i] = is_pruned
        return found

    def limits_for(leaves: Leaves, params: Tree, pruned: _Masks, count: jax.Array | int) -> _Masks:
        """Returns the magnitude below which each weight is pruned, shaped to broadcast."""
        all_weights = leaves.matching(params)
        weights = {i: jnp.asarray(all_weights[i]) for i in pruned}
        by_layer = stacked_layers.selected(leaves, stacked)
        share = percentile_at(count)
        if per_tensor:  # A tensor of zeros then has a threshold of 0.
            return {i: _own_limits(w, share, by_layer[i]) for i, w in weights.items()}

        limit = threshold(list(weights.values()), share)
        limits = {}
        for i, weight in weights.items():
            limits[i] = jnp.where(_is_in_use(weight, pruned[i], by_layer[i]), limit, 0)
        return limits

    def next_masks(leaves: Leaves, pruned: _Masks, state: PruneState) -> _Masks:
        """Returns the masks, which are taken again if they are stale, and grow if it is time."""
        if not gradual and any(is_sparse(x) for i, x in enumerate(leaves) if i in pruned):
            return pruned  # To look at a whole table, the step would need room for it.
        skip = Skip.of(state)
        steps_taken = steps.taken(state)

        def is_not_applied() -> jax.Array:
            return ~_is_applied(leaves.matching(afresh(leaves.params)), pruned)

        may_be_first = jnp.array(True) if steps_taken is None else steps_taken == 0
        is_stale = either(skip.keep(may_be_first, False), is_not_applied, lambda: jnp.array(False))
        count = 0 if state.count is None else state.count
        is_due = is_stale
        if gradual:
            is_due |= skip.keep(jnp.asarray(count % period == 0), False)

        def find() -> _Masks:
            lasting = {i: x & ~is_stale for i, x in pruned.items()}
            return limits_for(leaves, afresh(leaves.params), lasting, count)

        # Only the thresholds pass through the `cond`, so the other steps copy nothing.
        limits = either(is_due, find, lambda: optax.tree.zeros_like(jax.eval_shape(find)))
        weights = leaves.weights("prune")

        new = {}
        for i, old in pruned.items():
            new[i] = (old & ~is_stale) | (abs(widen(weights[i])) < limits[i])
        return new

    def first_masks(params: Tree) -> Tree:
        leaves = Leaves(params)
        weights = [jnp.asarray(w) for w in leaves.arrays()]
        if mask is None:
            by_layer = stacked_layers.selected(leaves, stacked)
            flags = [
                w.ndim - is_stacked > 1 for w, is_stacked in zip(weights, by_layer, strict=True)
            ]
        else:
            flags = leaves.selected(mask)
        pruned = []
        for weight, flag in zip(weights, flags, strict=True):
            pruned.append(jnp.zeros_like(weight, bool) if flag and weight.size else None)
        if weights and all(x is None for x in pruned):
            raise ValueError(f"prune's mask selects none of {paths.preview(leaves.names)}.")

        nothing = ranked(leaves, pruned)
        for i, limit in (limits_for(leaves, params, nothing, 0) if nothing else {}).items():
            pruned[i] = abs(widen(weights[i])) < limit
        return leaves.replace(pruned, per_weight(lambda _: None, params))

    def init(params: Tree) -> PruneState:
        count = jnp.zeros((), jnp.int32) if gradual else None
        pruned = init_at_once(first_masks, params)
        return check_order(PruneState(count, pruned, checked.init(params)))

    def update(
        updates: Tree, state: PruneState, params: Tree = None, **extra: object
    ) -> tuple[Tree, PruneState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        leaves = Leaves(out, params)
        weights = leaves.weights("prune")
        pruned = leaves.optional(state.pruned)
        changing = ranked(leaves, pruned)
        for i, is_pruned in (next_masks(leaves, changing, state) if changing else {}).items():
            pruned[i] = is_pruned

        moves = []
        for step, weight, is_pruned in zip(leaves, weights, pruned, strict=True):
            if is_pruned is None:
                moves.append(step)
                continue
            move = _to_zero(dense(step, weight) if gradual else step, weight, is_pruned)
            link_order.note_final("prune", [move], is_rounded=link_order.known(step).is_rounded)
            moves.append(move)

        count = None if state.count is None else optax.safe_increment(state.count)
        new_state = PruneState(count, leaves.replace(pruned, state.pruned), inner_state)
        return leaves.replace(moves), Skip.of(state).handled(new_state, "pruned")

    return transformation(init, update, "prune")


def _own_limits(weight: jax.Array, percentile: Scalar, is_stacked: bool) -> jax.Array:
    """Returns the threshold of a leaf, or of each of its layers."""
    if not is_stacked:
        return threshold([weight], percentile)
    layers = stacked_layers.require_whole(weight)
    of_each_layer = jax.vmap(lambda layer: threshold([layer], percentile))(layers)
    return jnp.expand_dims(of_each_layer, tuple(range(1, weight.ndim)))


def _is_in_use(weight: jax.Array, pruned: jax.Array, is_stacked: bool) -> jax.Array:
    """False for a leaf, or a layer, that is all zeros though nothing of it has been pruned."""
    if is_stacked and not meshes.varying(weight):
        within_a_layer = tuple(range(1, weight.ndim))
        has_weights, has_pruned = _any_of_each(weight != 0, pruned, within_a_layer)
        return jnp.expand_dims(has_weights | has_pruned, within_a_layer)
    has_weights, has_pruned = _any_of_each(weight != 0, pruned, tuple(range(weight.ndim)))
    return meshes.count_true(has_weights | has_pruned) > 0


def _is_applied(weights: Sequence[jax.Array], pruned: _Masks) -> jax.Array:
    """Whether some weights are pruned, and all of those are zero."""
    left_count = jnp.zeros((), jnp.int32)
    pruned_count = jnp.zeros((), jnp.int32)
    for i, x in pruned.items():
        has_left, has_pruned = _any_of_each(x & (weights[i] != 0), x, tuple(range(x.ndim)))
        left_count += meshes.count_true(has_left)
        pruned_count += meshes.count_true(has_pruned)
    return (pruned_count > 0) & (left_count == 0)


def _any_of_each(a: jax.Array, b: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns `a.any(axes)` and `b.any(axes)`. Taken one by one, a CPU would store the flags."""

    def together(flags: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        largest, any_of_b = cpu.max_and_any(flags[0].astype(jnp.int32), flags[1], axes)
        return largest > 0, any_of_b

    return cpu.on_one_cpu(together, lambda flags: (flags[0].any(axes), flags[1].any(axes)), (a, b))


def apply_pruning(params: T, opt_state: Tree) -> T:
    """Zeroes the pruned weights at once. With no `prune` in the chain it changes nothing.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.

    Returns:
        A tree like `params`.

    Raises:
        ValueError: If a later transformation could move the pruned weights again. Outside `jit`,
            also if no step has been taken, and these are not the weights that `init` was given.

    Examples:
        >>> w = jnp.array([[1.0, 2.0]])
        >>> print(apply_pruning(w, prune(optaxx.adam(), 50).init(w)))
        [[0. 2.]]
    """
    check_state(opt_state)
    require_parameters(params)
    weights = paths.named(params)
    check_order(opt_state, using=(PruneState,))
    for found in search.find(opt_state, PruneState):
        kept = paths.named(found.state.pruned)
        paths.require_owners(kept, weights)
        steps_taken = steps.taken(found.state)
        may_be_new = steps_taken is None or (
            not isinstance(steps_taken, jax.core.Tracer) and steps_taken == 0
        )
        for name, pruned in kept.items():
            if may_be_new:
                _require_own_mask(name, weights[name], pruned)
            weights[name] = jnp.where(pruned, 0, weights[name])
    return paths.updated(params, weights)


def _require_own_mask(name: str, weight: jax.Array, pruned: jax.Array) -> None:
    """Raises if a mask would zero a larger weight than one that it keeps, in the same layer."""
    size = abs(widen(weight))
    axes = tuple(range(1 if size.ndim > 1 else 0, size.ndim))
    largest_pruned = jnp.where(pruned, size, 0).max(axes)
    smallest_kept = jnp.where(pruned, jnp.inf, size).min(axes)
    is_foreign = (largest_pruned > smallest_kept).any()
    if not isinstance(is_foreign, jax.core.Tracer) and is_foreign:
        raise ValueError(
            f"The pruning mask of {name!r} was taken from other weights than these. Call tx.init "
            "again now that they are loaded."
        )


def _to_zero(step: Leaf, weight: jax.Array, pruned: jax.Array) -> Leaf:
    """Returns the step, changed to take the pruned weights to zero."""
    if not is_sparse(step):
        return jnp.where(pruned, -widen(weight), step)

    def on_rows(block: map_rows.Block, _: None) -> tuple[jax.Array, None]:
        to_zero = -widen(weight_rows(weight, block.rows))
        return jnp.where(block.rows.take(pruned), to_zero, block.values), None

    return map_rows.visit(on_rows, step, pruned, None)[0]
