"""Dynamic loss scaling, for float16 gradients."""

from __future__ import annotations

from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_integer, check_number, check_precise, is_zero
from optaxx._dtypes import widen
from optaxx._precision.guards.skipping import guarded_init, guarded_update
from optaxx._state import search
from optaxx._state.base import check_state
from optaxx._state.checks import forgotten_calls
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import LossScaleState, SkipState, StaticScaleState
from optaxx._state.microbatches import has_gradient
from optaxx._state.wrapping import as_inner, transformation
from optaxx._trees import paths
from optaxx._types import Scalar, Tree


def dynamic_loss_scale(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    init_scale: Scalar = 2.0**14,
    growth_interval: int | jax.Array = 250,
    growth_factor: Scalar = 2.0,
    backoff_factor: Scalar = 0.5,
    min_scale: Scalar = 2.0**-14,
    max_scale: Scalar = 2.0**24,
) -> optax.GradientTransformationExtraArgs:
    """Unscales gradients, skips overflows and adapts the scale.

    Differentiate `scale_loss(loss, opt_state)`, and put this outermost, with every other
    transformation in `inner`.

    ```
    on overflow:                        skip; scale = max(scale*backoff_factor, min_scale)
    after growth_interval good steps:   scale = min(scale*growth_factor, max_scale)
    ```

    Steps are skipped as by `skip_nonfinite`. If even `min_scale` overflows, the run has
    diverged, and `metrics(opt_state)["stuck_steps"]` counts up.

    Paper: Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.

    Args:
        inner: Any transformation. It gets unscaled gradients in float32 or wider.
        init_scale: The first scale.
        growth_interval: The good steps in a row after which the scale grows.
        growth_factor: At least 1.
        backoff_factor: In (0, 1].
        min_scale: The floor. A loss that is a large sum needs a scale below 1.
        max_scale: The ceiling.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `inner` holds another loss scale. Also when
            a jitted step is traced whose loss was not scaled.

    Examples:
        >>> tx, w = dynamic_loss_scale(optaxx.sgd(1.0)), jnp.ones(1, jnp.float16)
        >>> state = tx.init(w)
        >>> grads = jax.grad(lambda w: scale_loss(w.sum() / 4, state))(w)
        >>> print(grads.tolist(), tx.update(grads, state, w)[0])
        [4096.0] [-0.25]
    """
    checked = as_inner("inner", inner)
    interval = check_integer("growth_interval", growth_interval, at_least=1)
    growth = check_number("growth_factor", growth_factor, at_least=1)
    backoff = check_number("backoff_factor", backoff_factor, above=0, at_most=1)
    # The reciprocal must be a normal float32 too.
    first = check_precise("init_scale", init_scale, at_least=2.0**-126, at_most=2.0**126)
    low = check_precise("min_scale", min_scale, at_least=2.0**-126, at_most=2.0**126)
    high = check_precise("max_scale", max_scale, at_least=2.0**-126, at_most=2.0**126)
    known = not any(isinstance(x, jax.Array) for x in (first, low, high))
    if known and not low <= first <= high:
        raise ValueError(
            f"init_scale must lie between min_scale={low} and max_scale={high}, got {first}."
        )

    never_changes = known and (low == high or (is_zero(growth - 1) and is_zero(backoff - 1)))

    def init(params: Tree) -> LossScaleState:
        good = jnp.zeros((), jnp.int32)
        stuck = jnp.zeros((), jnp.int32)
        scale = jnp.array(first, jnp.float32)
        return LossScaleState(scale, good, stuck, guarded_init(checked, params))

    def update(
        updates: Tree, state: LossScaleState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LossScaleState]:
        scale = state.loss_scale
        forgotten_calls.require_scaled(updates, params, scale, first if never_changes else None)
        updates, skip_state = guarded_update(
            checked, updates, state.skip_state, params, extra, unscale=1 / scale
        )
        counts = has_gradient(state.skip_state, extra)
        good = jnp.where(skip_state.skipped, 0, state.good_steps + jnp.int32(counts))
        grow = counts & (good >= interval)
        stuck = skip_state.skipped & (scale <= jnp.float32(low))
        in_a_row = jnp.where(stuck, optax.safe_increment(state.stuck_steps), 0)
        scale = jnp.where(grow, jnp.minimum(scale * growth, high), scale)
        # An imported scale may be below `min_scale`, and an overflow must not raise it.
        scale = jnp.where(skip_state.skipped, jnp.clip(scale * backoff, low, scale), scale)
        return updates, LossScaleState(
            loss_scale=scale.astype(jnp.float32),
            good_steps=jnp.where(grow, 0, good),
            stuck_steps=jnp.where(counts, in_a_row, state.stuck_steps),
            skip_state=skip_state,
        )

    return transformation(init, update, "dynamic_loss_scale")


def scale_loss(loss: ArrayLike, opt_state: Tree) -> jax.Array:
    """The loss to differentiate: times the current scale, in float32 or wider.

    With no `dynamic_loss_scale` in the chain it is `loss` itself, so one train step
    serves every precision.

    Args:
        loss: The loss.
        opt_state: The state of the whole optimizer.

    Returns:
        The scaled loss.

    Raises:
        TypeError: If `opt_state` is not a state, such as the optimizer itself.
        ValueError: If the loss scale or `skip_nonfinite` is not outermost, so that something
            would see scaled gradients or NaNs, or advance on a skipped step. Also if the scale
            is inside a wrapper that optaxx does not know, or `opt_state` holds two optimizers.

    Examples:
        >>> print(scale_loss(0.5, dynamic_loss_scale(optaxx.sgd(1.0)).init(jnp.ones(1))))
        8192.0
    """
    check_state(opt_state)
    if paths.has_state(loss):
        raise TypeError("loss is an optimizer's state. The order is scale_loss(loss, opt_state).")
    scales = (LossScaleState, StaticScaleState)
    check_order(opt_state, using=(*scales, SkipState))
    for found in search.find(opt_state, scales):
        loss = widen(loss) * found.state.loss_scale
    return cast(jax.Array, loss)
