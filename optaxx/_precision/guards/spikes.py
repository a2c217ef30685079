"""Skipping a step whose gradient is far larger than the recent ones."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_integer, check_number
from optaxx._backends.eager_cond import either
from optaxx._precision.guards.skipping import Measured, update_unless
from optaxx._precision.storage import formats
from optaxx._state import hints
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import SpikeState
from optaxx._state.classes.precision import MOST_SEEN, NormHistory
from optaxx._state.microbatches import has_gradient
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.arithmetic import coalesced, map_values, scaled
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree

# Spikes that come at random, at half the tolerated rate, get this far ahead once in 20,000.
_BURSTS = 8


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

    High norms that last are not spikes. If the norm is still high after `patience` skips in a row,
    that step is taken, and the mean starts again from it. The same happens when spikes keep coming
    back more often than once in `history` steps, as soon as they are eight ahead of that rate.
    Norms below `mean / factor` lower the mean only once `history` of them have come in a row, and
    a zero gradient is not counted at all. So small batches among large ones cannot starve a run.

    A gradient that is not finite is always skipped. So is one whose norm overflows, which counts as
    a spike. `metrics` shows `spike` and `skipped_spikes`.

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
    checked = as_inner("inner", inner)
    factor = check_number("factor", factor, above=1)
    history = check_integer("history", history, at_least=1)
    patience = check_integer("patience", patience, at_least=1)

    def init(params: Tree) -> SpikeState:
        state = SpikeState(
            skipped=jnp.zeros((), bool),
            spikes=jnp.zeros((), jnp.int32),
            in_a_row=jnp.zeros((), jnp.int32),
            seen=jnp.zeros((), jnp.int32),
            mean_norm=jnp.zeros((), jnp.float32),
            inner_state=formats.init_wide(checked.init, params),
        )
        return check_order(state)

    def update(
        updates: Tree, state: SpikeState, params: Tree = None, **extra: object
    ) -> tuple[Tree, SpikeState]:
        leaves = Leaves(updates, params)
        outside = Skip.of(state)
        merged = [coalesced(g) for g in leaves]
        squares = hints.sums_of_squares(merged)
        judged = list(itertools.compress(merged, leaves.are_gradients))
        judged_squares = list(itertools.compress(squares, leaves.are_gradients))
        norm = norms.norm(judged_squares).astype(jnp.float32)
        norm = jnp.where(has_gradient(state.inner_state, extra), norm, 0)

        # A norm that overflows is a spike, unless an entry is itself infinite. A guard outside that
        # has measured these very gradients has caught that already.
        is_huge = jnp.isinf(norm)
        if any(hints.SQUARES.get(g) is None for g in judged):
            is_huge = either(is_huge, _all_finite, lambda _: jnp.array(False), judged)

        past = state.history()
        has_seen_enough = past.seen.astype(float) >= jnp.asarray(history, float) / 5
        is_high = has_seen_enough & jnp.isfinite(norm) & (norm > factor * past.mean)
        is_lasting = (past.highs >= patience) | (past.bursts >= _BURSTS)
        is_spike = is_huge | (is_high & ~is_lasting)
        is_bad = is_spike | ~jnp.isfinite(norm)

        # Each of these cases overrules those above it.
        now = _after_a_usual_norm(past, norm, factor, history)
        now = optax.tree.where(is_high, _restarted(past, norm, history), now)
        now = optax.tree.where(is_bad | (norm == 0), past, now)
        now = optax.tree.where(is_spike, _after_a_spike(past), now)

        grads = Measured(leaves, [scaled(g, 1) for g in merged], squares)
        out, inner_state = update_unless(
            is_bad, checked, grads, state.inner_state, params, extra, outside=outside.flag
        )
        spikes = jnp.where(is_spike, optax.safe_increment(state.spikes), state.spikes)
        return out, outside.handled(SpikeState.of(is_bad, spikes, now, inner_state), "inner_state")

    return transformation(init, update, "skip_spikes")


def _after_a_spike(past: NormHistory) -> NormHistory:
    starts_a_burst = (past.highs == 0).astype(jnp.int32)
    return past._replace(
        highs=past.highs + 1,
        lows=jnp.zeros_like(past.lows),
        bursts=jnp.minimum(past.bursts + starts_a_burst, _BURSTS),
    )


def _restarted(past: NormHistory, norm: jax.Array, history: int | jax.Array) -> NormHistory:
    """Returns the history once high norms have become the usual ones."""
    zero = jnp.zeros_like(past.seen)
    seen = jnp.minimum(past.seen + 1, history).astype(jnp.int32)
    return NormHistory(mean=norm, seen=seen, highs=zero, lows=zero, bursts=zero)


def _after_a_usual_norm(
    past: NormHistory, norm: jax.Array, factor: Scalar, history: int | jax.Array
) -> NormHistory:
    history = jnp.minimum(history, MOST_SEEN // 2).astype(jnp.int32)
    is_low = (past.seen >= history) & (factor * norm < past.mean)
    mean = past.mean + (norm - past.mean) / jnp.minimum(past.seen + 1, history).astype(norm.dtype)
    round_ends = past.seen + 1 >= 2 * history
    return NormHistory(
        mean=jnp.where(is_low & (past.lows < history), past.mean, mean),
        seen=jnp.where(round_ends, history, past.seen + 1),
        highs=jnp.zeros_like(past.highs),
        lows=jnp.where(is_low, jnp.minimum(past.lows + 1, history), 0),
        bursts=jnp.maximum(past.bursts - round_ends.astype(jnp.int32), 0),
    )


def _all_finite(grads: list[Leaf]) -> jax.Array:
    faults = (map_values(lambda x: (~jnp.isfinite(x)).astype(jnp.float32), g) for g in grads)
    return norms.norm(norms.sums_of_squares(faults)) == 0
