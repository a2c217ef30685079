"""Skipping a step whose gradients are not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, nesting, norms, paths
from optaxx._foundations.checks import Scalar
from optaxx._foundations.dtypes import is_half, widen
from optaxx._foundations.guard import KEYWORD, Guard
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.slices import coalesced, map_values, scaled
from optaxx._foundations.states import LossScaleState, SkipState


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

    Raises:
        ValueError: In `init`, if `inner` holds a loss scale.

    Examples:
        >>> tx, w = skip_nonfinite(optaxx.sgd(1.0)), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(w), w)
        >>> print(updates, optaxx.metrics(state)["skipped"])
        [0. 0.] True
    """
    checked = checks.transformation("inner", inner)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return guarded_update(checked, updates, state, params, extra, unscale=1.0)

    return optax.GradientTransformationExtraArgs(
        lambda params: guarded_init(checked, params), update
    )


def guarded_init(inner: optax.GradientTransformation, params: Any) -> SkipState:
    """The state of a run with no skips yet."""
    inner_state = _init_for_wide_gradients(inner, params)
    nesting.refuse(
        inner_state,
        LossScaleState,
        "dynamic_loss_scale is inside another overflow check, which would keep its "
        "scale from ever backing off. Remove the outer one.",
    )
    zeros = (jnp.zeros((), dtype) for dtype in (bool, jnp.int32, jnp.float32))
    return SkipState._make([*zeros, inner_state])


def guarded_update(
    inner: optax.GradientTransformationExtraArgs,
    updates: Any,
    state: SkipState,
    params: Any,
    extra: dict[str, Any],
    *,
    unscale: Scalar,
) -> tuple[Any, SkipState]:
    """Runs `inner` on `updates * unscale`, and undoes it if they are not finite."""
    leaves = Leaves(updates, params)
    raw = [coalesced(g) for g in leaves]
    squares = [square * unscale * unscale for square in norms.sums_of_squares(raw)]
    norm = norms.norm(squares)
    skip = ~jnp.isfinite(norm)

    grads, guard = [scaled(g, unscale) for g in raw], Guard(skip)
    guard.remember(grads, squares)
    out, inner_state = inner.update(
        leaves.replace(grads), state.inner_state, params, **{**extra, KEYWORD: guard}
    )
    steps = Leaves(out)
    out = steps.replace(map_values(lambda x: jnp.where(skip, 0, x), x) for x in steps)
    inner_state = jax.tree.map(guard.hold, state.inner_state, inner_state)
    skips = jnp.where(skip, optax.safe_increment(state.skipped_steps), state.skipped_steps)
    return out, SkipState(skip, skips, norm.astype(jnp.float32), inner_state)


def _init_for_wide_gradients(inner: optax.GradientTransformation, params: Any) -> Any:
    """`inner.init`, with state widened where it is half only because the weights are.

    Stock rules start their moments in the weights' dtype, where unscaled gradients would
    underflow. State that is half by request, as with `state_dtype`, stays so.
    """
    state = inner.init(params)
    if not any(map(is_half, jax.tree.leaves(state))):
        return state
    wide_params = jax.tree.map(lambda p: widen(p) if is_half(p) else p, params)
    reference = paths.flatten(jax.eval_shape(lambda: inner.init(wide_params)))
    requested = {path for path, x in reference if is_half(x)}
    leaves = [
        widen(x) if is_half(x) and path not in requested else x for path, x in paths.flatten(state)
    ]
    return paths.rebox(leaves, state)
