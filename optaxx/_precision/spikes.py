"""Skipping a step whose gradient is far larger than the recent ones."""

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_integer, check_number
from optaxx._hints import known_norms
from optaxx._hints.skipped_step import Skip
from optaxx._precision.skipping import update_unless
from optaxx._state.classes import SpikeState
from optaxx._state.order_check import check_order
from optaxx._state.wrapping import as_inner, transformation
from optaxx._storage import formats
from optaxx._tables.coalescing import coalesced
from optaxx._tables.indexed_slices import scaled
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree


def skip_spikes(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    factor: Scalar = 5.0,
    history: int | jax.Array = 50,
    patience: int | jax.Array = 3,
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradient norm is above `factor` times the recent mean norm.

    A skipped step gives zero updates, and leaves the state of `inner` as it was. Put this just
    inside the overflow check. A spike does not count as an overflow, so the loss scale stays.

    If the norm is still high after `patience` skips in a row, it has shifted for good. That step is
    taken, and the mean starts again from it. A gradient that is not finite is always skipped.
    `metrics` shows `spike` and `skipped_spikes`.

    Args:
        inner: Any transformation. Put a clip in here, so that the norm is judged before it.
        factor: Above 1.
        history: About how many steps the mean covers. No spike is skipped until a fifth as many
            have been seen.
        patience: The most spikes to skip in a row.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `inner` holds a loss scale.

    Examples:
        >>> tx = skip_spikes(optaxx.sgd(1.0), history=5)
        >>> _, state = tx.update(jnp.array([1.0]), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.array([2.0]), state)[0], tx.update(jnp.array([9.0]), state)[0])
        [-2.] [0.]
    """
    checked, factor = as_inner("inner", inner), check_number("factor", factor, above=1)
    history = check_integer("history", history, at_least=1)
    patience = check_integer("patience", patience, at_least=1)

    def init(params: Tree) -> SpikeState:
        spikes, in_a_row, seen = (jnp.zeros((), jnp.int32) for _ in range(3))
        skipped, mean = jnp.zeros((), bool), jnp.zeros((), jnp.float32)
        inner_state = formats.init_wide(checked.init, params)
        return check_order(SpikeState(skipped, spikes, in_a_row, seen, mean, inner_state))

    def update(
        updates: Tree, state: SpikeState, params: Tree = None, **extra: object
    ) -> tuple[Tree, SpikeState]:
        leaves, outside = Leaves(updates, params), Skip.of(state)
        grads = [coalesced(g) for g in leaves]
        squares = known_norms.sums_of_squares(grads)
        norm = norms.norm(squares).astype(jnp.float32)
        finite = jnp.isfinite(norm)
        high = finite & (5 * state.seen >= history) & (norm > factor * state.mean_norm)
        spike = high & (state.in_a_row < patience)
        skip = spike | ~finite if outside.flag is None else spike | ~finite | outside.flag
        grads = [scaled(g, 1) for g in grads]
        with known_norms.SQUARES.holding(zip(grads, squares, strict=True)):
            out, inner_state = update_unless(
                skip, checked, leaves.replace(grads), state.inner_state, params, extra
            )
        seen = jnp.minimum(state.seen + 1, history).astype(jnp.int32)
        mean = jnp.where(high, norm, state.mean_norm + (norm - state.mean_norm) / seen)
        new_state = SpikeState(
            skipped=skip,
            spikes=jnp.where(spike, optax.safe_increment(state.spikes), state.spikes),
            in_a_row=jnp.where(skip, state.in_a_row + spike, 0),
            seen=jnp.where(skip, state.seen, seen),
            mean_norm=jnp.where(skip, state.mean_norm, mean),
            inner_state=inner_state,
        )
        return out, outside.handled(new_state, "inner_state")

    return transformation(init, update)
