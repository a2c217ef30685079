"""The states of the guards, loss scales, master weights and compact state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._state.base import state
from optaxx._state.checks import order_rules
from optaxx._state.traits import Does, Exact, Gate, Traits
from optaxx._types import Tree


@state
class SkipState(NamedTuple):
    skipped: jax.Array  # Whether the last step was.
    skipped_steps: jax.Array
    grad_norm: jax.Array
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.SKIPS | Does.CHECKS_OVERFLOW,
            bans=order_rules.OVERFLOW_CHECK,
            bans_in_use=order_rules.OVERFLOW_CHECK_IN_USE,
            gate=Gate("inner_state", lambda _: ~self.skipped),
            metrics=lambda: {
                "skipped": self.skipped,
                "skipped_steps": self.skipped_steps,
                "grad_norm": self.grad_norm,
            },
        )


class NormHistory(NamedTuple):
    """What `skip_spikes` remembers of the recent norms."""

    mean: jax.Array
    seen: jax.Array  # Norms so far. From `history` it goes up to twice that, and round again.
    highs: jax.Array  # Spikes in a row.
    lows: jax.Array  # Norms in a row that were far below the mean.
    bursts: jax.Array  # Runs of spikes, less one for each round of `seen`.


MOST_SEEN = 2**27
"""`NormHistory.seen` must stay below this."""


@state
class SpikeState(NamedTuple):
    skipped: jax.Array  # Whether the last step was.
    spikes: jax.Array
    in_a_row: jax.Array  # Read this and the next two through `history`.
    seen: jax.Array
    mean_norm: jax.Array
    inner_state: Tree

    def history(self) -> NormHistory:
        """Returns the four counts, for which the released format has only two fields."""
        bursts, seen = jnp.divmod(self.seen, MOST_SEEN)
        highs = jnp.maximum(self.in_a_row, 0)
        lows = jnp.maximum(-self.in_a_row, 0)
        return NormHistory(self.mean_norm, seen, highs, lows, bursts)

    @staticmethod
    def of(
        skipped: jax.Array, spikes: jax.Array, history: NormHistory, inner_state: Tree
    ) -> "SpikeState":
        in_a_row = history.highs - history.lows  # One of them is always 0.
        seen = history.seen + history.bursts * MOST_SEEN
        return SpikeState(skipped, spikes, in_a_row, seen, history.mean, inner_state)

    def traits(self) -> Traits:
        return Traits(
            Does.SKIPS,
            bans=order_rules.OVERFLOW_CHECK,
            metrics=lambda: {
                "spike": self.skipped & (self.history().highs > 0),
                "skipped_spikes": self.spikes,
            },
            gate=Gate("inner_state", lambda _: ~self.skipped),
            together=("in_a_row", "seen", "mean_norm"),
            keeps="the history of skip_spikes",
        )


@state
class LossScaleState(NamedTuple):
    loss_scale: jax.Array
    good_steps: jax.Array  # Since the scale last changed.
    stuck_steps: jax.Array  # Overflows in a row at `min_scale`.
    skip_state: SkipState

    def traits(self) -> Traits:
        return Traits(
            Does.SCALES_LOSS | Does.ADAPTS_SCALE,
            keeps="the loss scale",
            bans_in_use=order_rules.DYNAMIC_LOSS_SCALE,
            metrics=lambda: {"loss_scale": self.loss_scale, "stuck_steps": self.stuck_steps},
        )


@state
class StaticScaleState(NamedTuple):
    loss_scale: jax.Array

    def traits(self) -> Traits:
        return Traits(
            Does.SCALES_LOSS,
            bans_in_use=order_rules.LOSS_SCALE,
            metrics=lambda: {"loss_scale": self.loss_scale},
        )


_MASTERS = "the master weights (see get_master_weights)"


@state
class MasterState(NamedTuple):
    master: Exact  # `None` for a leaf that is already wide.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.master):
            return Traits()
        return Traits(Does.KEEPS_WEIGHTS, bans=order_rules.final("master_weights"), keeps=_MASTERS)


@state
class RoundingState(NamedTuple):
    count: jax.Array  # Steps applied, which seed the noise.
    correction: Exact  # The third byte of each 24-bit weight, and `None` for any other.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.correction):
            return Traits(bans=order_rules.final("stochastic_rounding"), steps=("count",))
        return Traits(
            Does.KEEPS_WEIGHTS,
            bans=order_rules.final("master_weights"),
            steps=("count",),
            keeps=_MASTERS,
        )


@state
class CompactState(NamedTuple):
    count: jax.Array  # Steps applied, which seed the noise.
    inner_state: Tree  # With a `Quantized` for each field that mirrors the parameters.

    def traits(self) -> Traits:
        return Traits(bans=order_rules.COMPACT, steps=("count",))
