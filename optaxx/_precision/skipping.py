"""Skipping a step whose gradients are not finite."""

import jax
import jax.numpy as jnp
import optax

from optaxx._hints import known_norms
from optaxx._hints.skipped_step import Skip
from optaxx._state.classes import SkipState
from optaxx._state.order_check import check_order
from optaxx._state.wrapping import Inner, as_inner, transformation
from optaxx._storage import formats
from optaxx._tables.coalescing import coalesced
from optaxx._tables.indexed_slices import scaled, zeroed_if
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree


def skip_nonfinite(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Skips any step whose gradient norm is not finite. Put it outermost.

    A skipped step gives zero updates and leaves the state of `inner` as it was. Unlike
    `optax.apply_if_finite`, it never gives up and applies the NaNs. Gradients so large
    that their squares overflow (about 1e19 in float32) are skipped too, as they would
    ruin a second moment. For float16, use `dynamic_loss_scale`, which includes this.

    Args:
        inner: Any transformation. It gets gradients in float32 or wider.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `init`, if `inner` holds a loss scale.

    Examples:
        >>> tx, w = skip_nonfinite(optaxx.sgd(1.0)), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(w), w)
        >>> print(updates, optaxx.metrics(state)["skipped"])
        [0. 0.] True
    """
    checked = as_inner("inner", inner)

    def update(
        updates: Tree, state: SkipState, params: Tree = None, **extra: object
    ) -> tuple[Tree, SkipState]:
        return guarded_update(checked, updates, state, params, extra, unscale=1.0)

    return transformation(lambda params: guarded_init(checked, params), update)


def guarded_init(inner: Inner, params: Tree) -> SkipState:
    """The state of a run with no skips yet."""
    skipped, skips, norm = (jnp.zeros((), dtype) for dtype in (bool, jnp.int32, jnp.float32))
    return check_order(SkipState(skipped, skips, norm, formats.init_wide(inner.init, params)))


def guarded_update(
    inner: Inner,
    updates: Tree,
    state: SkipState,
    params: Tree,
    extra: dict[str, object],
    *,
    unscale: Scalar,
) -> tuple[Tree, SkipState]:
    """Runs `inner` on `updates * unscale`, and undoes it if they are not finite."""
    leaves = Leaves(updates, params)
    raw = [coalesced(g) for g in leaves]
    squares = [square * unscale * unscale for square in norms.sums_of_squares(raw)]
    norm = norms.norm(squares)
    skip = ~jnp.isfinite(norm)

    grads = [scaled(g, unscale) for g in raw]
    with known_norms.SQUARES.holding(zip(grads, squares, strict=True)):
        out, inner_state = update_unless(
            skip, inner, leaves.replace(grads), state.inner_state, params, extra
        )
    skips = jnp.where(skip, optax.safe_increment(state.skipped_steps), state.skipped_steps)
    return out, SkipState(skip, skips, norm.astype(jnp.float32), inner_state)


def update_unless(
    skip: jax.Array, inner: Inner, grads: Tree, state: Tree, params: Tree, extra: dict[str, object]
) -> tuple[Tree, Tree]:
    """A step of `inner`, or if `skip` is true, zeros and the state as it was."""
    with Skip(skip).told_to(state) as undo:
        out, new = inner.update(grads, state, params, **extra)
    steps = Leaves(out)
    return steps.replace(zeroed_if(skip, x) for x in steps), undo(new)
