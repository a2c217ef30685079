"""Magnitude pruning."""

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, masks, nesting, paths, visits
from optaxx._foundations.copies import weight_rows
from optaxx._foundations.dtypes import widen
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.masks import Mask
from optaxx._foundations.slices import Leaf, dense, is_sparse
from optaxx._foundations.states import PruneState
from optaxx._foundations.transform import as_inner, transformation
from optaxx._foundations.types import Scalar, T, Tree
from optaxx._foundations.verdict import Verdict
from optaxx._structure.percentile import threshold


def prune(
    inner: optax.GradientTransformation | optax.MultiSteps,
    percentile: optax.ScalarOrSchedule,
    *,
    mask: Mask = None,
    per_tensor: bool = False,
    period: int | jax.Array = 100,
) -> optax.GradientTransformationExtraArgs:
    """Holds the smallest weights at exactly zero (Han et al., 2015).

    ```
    pruned = abs(weights) < percentile of all the masked leaves' magnitudes
    ```

    Ties at the threshold survive. The masks are taken in `init`, so load the weights before
    it, and call `apply_pruning` after it. Gradients and moments are not masked.

    With a schedule (or an array, which may change) the masks grow every `period` steps, as
    in Zhu and Gupta, 2017; a pruned weight never returns. That can reach any row, so sparse
    updates then come out dense.

    Args:
        inner: A whole optimizer, learning rate included.
        percentile: In [0, 100), or a schedule of such values.
        mask: The leaves to prune; by default those with two or more dimensions.
        per_tensor: Give each leaf its own threshold.
        period: The steps between mask updates, under a schedule.

    Raises:
        ValueError: If an argument is out of range, no leaf is selected, or `inner` holds an
            overflow check or `deferred_momentum`.

    Examples:
        >>> tx, w = prune(optaxx.sgd(1.0), 50), jnp.array([[4.0, -1.0], [2.0, 3.0]])
        >>> print(apply_pruning(w, tx.init(w)).ravel())
        [4. 0. 0. 3.]
    """
    checked = as_inner("inner", inner)
    mask, period = masks.check("mask", mask), checks.integer("period", period, at_least=1)
    gradual = callable(percentile) or isinstance(percentile, jax.Array)

    def percentile_at(count: jax.Array | int) -> Scalar:
        value = percentile(count) if callable(percentile) else percentile
        return checks.number("percentile", value, at_least=0, below=100)

    percentile_at(0)

    def thresholds(weights: list[jax.Array], count: jax.Array) -> list[jax.Array]:
        if per_tensor:
            return [threshold([w], percentile_at(count)) for w in weights]
        return [threshold(weights, percentile_at(count))] * len(weights)

    def no_thresholds(weights: list[jax.Array], count: jax.Array) -> list[jax.Array]:
        return [jnp.zeros_like(x) for x in jax.eval_shape(thresholds, weights, count)]

    def init(params: Tree) -> PruneState:
        inner_state, count = checked.init(params), jnp.zeros((), jnp.int32)
        leaves = Leaves(params)
        weights, pruned = (
            [jnp.asarray(w) for w in leaves.arrays()],
            per_weight(lambda _: None, params),
        )
        flags = [w.ndim > 1 for w in weights] if mask is None else leaves.selected(mask)
        chosen = {i: w for i, w in enumerate(weights) if flags[i] and w.size}
        if chosen:
            limits = dict(zip(chosen, thresholds([*chosen.values()], count), strict=True))
            new = (abs(w) < limits[i] if i in chosen else None for i, w in enumerate(weights))
            pruned = leaves.replace(new, pruned)
        elif weights:
            raise ValueError(f"prune's mask selects none of {paths.preview(leaves.names)}.")
        return nesting.check_order(PruneState(count if gradual else None, pruned, inner_state))

    def update(
        updates: Tree, state: PruneState, params: Tree = None, **extra: object
    ) -> tuple[Tree, PruneState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        leaves, count, verdict = Leaves(out, params), state.count, Verdict.of(state)
        weights, steps = leaves.weights("prune"), list(leaves)
        everything = leaves.optional(state.pruned)
        pruned = {i: x for i, x in enumerate(everything) if x is not None}
        if gradual and count is not None and pruned:
            targets = [jnp.asarray(weights[i]) for i in pruned]
            # Only the thresholds pass through the `cond`, so the other steps copy nothing.
            limits = jax.lax.cond(count % period == 0, thresholds, no_thresholds, targets, count)
            for i, w, limit in zip(pruned, targets, limits, strict=True):
                pruned[i] = verdict.keep(pruned[i] | (abs(w) < limit), pruned[i])
                steps[i] = dense(steps[i], w)
            count = optax.safe_increment(count)
        for i, x in pruned.items():
            steps[i] = _to_zero(steps[i], weights[i], x)
        new = leaves.replace(map(pruned.get, range(len(everything))), state.pruned)
        return leaves.replace(steps), verdict.vouch(PruneState(count, new, inner_state), "pruned")

    return transformation(init, update)


def apply_pruning(params: T, opt_state: Tree) -> T:
    """Zeroes the pruned weights at once. With no `prune` in the chain it changes nothing.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.

    Raises:
        ValueError: If a later link could move the pruned weights again.

    Examples:
        >>> w = jnp.array([[1.0, 2.0]])
        >>> print(apply_pruning(w, prune(optaxx.adam(), 50).init(w)))
        [[0. 2.]]
    """
    weights = paths.named(params)
    nesting.check_order(opt_state, using=(PruneState,))
    for found in nesting.find(opt_state, PruneState):
        for name, pruned in paths.named(found.state.pruned).items():
            if name not in weights or jnp.shape(weights[name]) != pruned.shape:
                raise ValueError(f"params has no leaf {name!r} of shape {pruned.shape}.")
            weights[name] = jnp.where(pruned, 0, weights[name])
    return paths.updated(params, weights)


def _to_zero(step: Leaf, weight: jax.Array, pruned: jax.Array) -> Leaf:
    """The step, changed to take the pruned weights to zero."""
    if not is_sparse(step):
        return jnp.where(pruned, -widen(weight), step)

    def on_rows(block: visits.Block, _: None) -> tuple[jax.Array, None]:
        to_zero = -widen(weight_rows(weight, block.rows))
        return jnp.where(block.rows.take(pruned), to_zero, block.values), None

    return visits.visit(on_rows, step, pruned, None)[0]
