"""Magnitude pruning."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, masks, nesting, paths, rows
from optaxx._foundations.dtypes import widen
from optaxx._foundations.guard import Guard
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.masks import Mask
from optaxx._foundations.slices import dense, is_sparse
from optaxx._foundations.states import PruneState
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
    checked = checks.transformation("inner", inner)
    mask, period = masks.check("mask", mask), checks.integer("period", period, at_least=1)
    gradual = callable(percentile) or isinstance(percentile, jax.Array)

    def percentile_at(count: Any) -> Any:
        value = percentile(count) if callable(percentile) else percentile
        return checks.number("percentile", value, at_least=0, below=100)

    percentile_at(0)

    def thresholds(weights: list[Any], count: jax.Array) -> list[jax.Array]:
        if per_tensor:
            return [threshold([w], percentile_at(count)) for w in weights]
        return [threshold(weights, percentile_at(count))] * len(weights)

    def init(params: optax.Params) -> Any:
        inner_state, count = checked.init(params), jnp.zeros((), jnp.int32)
        nesting.require_every_step("prune", inner_state)
        leaves = Leaves(params)
        weights, pruned = ([jnp.asarray(w) for w in leaves], per_weight(lambda _: None, params))
        flags = [w.ndim > 1 for w in weights] if mask is None else leaves.selected(mask)
        chosen = {i: w for i, w in enumerate(weights) if flags[i] and w.size}
        if chosen:
            limits = dict(zip(chosen, thresholds([*chosen.values()], count), strict=True))
            new = (abs(w) < limits[i] if i in chosen else None for i, w in enumerate(weights))
            pruned = leaves.replace(new, pruned)
        elif weights:
            raise ValueError(f"prune's mask selects none of {paths.preview(leaves.names)}.")
        return PruneState(count if gradual else None, pruned, inner_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        leaves, count = Leaves(out, params), state.count
        weights, steps = leaves.weights("prune"), list(leaves)
        pruned = leaves.aligned(state.pruned)
        chosen = [i for i, x in enumerate(pruned) if x is not None]
        if gradual and chosen:
            targets = [jnp.asarray(weights[i]) for i in chosen]
            none = optax.tree.zeros_like(jax.eval_shape(thresholds, targets, count))
            # Only the thresholds pass through the `cond`, so the other steps copy nothing.
            limits = jax.lax.cond(count % period == 0, thresholds, lambda *_: none, targets, count)
            for i, w, limit in zip(chosen, targets, limits, strict=True):
                pruned[i] = Guard.of(extra).hold(pruned[i], pruned[i] | (abs(w) < limit))
                steps[i] = dense(steps[i], w)
            count = optax.safe_increment(count)
        for i in chosen:
            steps[i] = _to_zero(steps[i], weights[i], pruned[i])
        state = PruneState(count, leaves.replace(pruned, state.pruned), inner_state)
        return leaves.replace(steps), state

    return optax.GradientTransformationExtraArgs(init, update)


def apply_pruning(params: optax.Params, opt_state: optax.OptState) -> Any:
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
    for found in nesting.find(opt_state, PruneState):
        if found.later_links():
            raise ValueError("prune is followed by another link. Put that link inside it.")
        for name, pruned in paths.named(found.state.pruned).items():
            if name not in weights or jnp.shape(weights[name]) != pruned.shape:
                raise ValueError(f"params has no leaf {name!r} of shape {pruned.shape}.")
            weights[name] = jnp.where(pruned, 0, weights[name])
    return paths.updated(params, weights)


def _to_zero(step: Any, weight: Any, pruned: jax.Array) -> Any:
    """The step, changed to take the pruned weights to zero."""
    if not is_sparse(step):
        return jnp.where(pruned, -widen(weight), step)
    step = step.coalesce()
    weight, pruned = (rows.take(x, step.indices, step.axis) for x in (weight, pruned))
    return step._holding(_to_zero(step.values, weight, pruned))
