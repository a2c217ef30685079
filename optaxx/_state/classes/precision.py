"""The states of the guards, loss scales, master weights and compact state."""

from typing import NamedTuple

import jax

from optaxx._state import order_rules
from optaxx._state.base import state
from optaxx._state.traits import Does, Traits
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
            metrics=lambda: {
                "skipped": self.skipped,
                "skipped_steps": self.skipped_steps,
                "grad_norm": self.grad_norm,
            },
        )


@state
class SpikeState(NamedTuple):
    skipped: jax.Array  # Whether the last step was.
    spikes: jax.Array
    in_a_row: jax.Array  # Spikes, or if it is negative, norms far below the mean.
    seen: jax.Array  # How many norms, and in its top bits, how many recent runs of spikes.
    mean_norm: jax.Array
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.SKIPS,
            bans=order_rules.OVERFLOW_CHECK,
            metrics=lambda: {
                "spike": self.skipped & (self.in_a_row > 0),
                "skipped_spikes": self.spikes,
            },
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
            Does.ADAPTS_SCALE,
            keeps="the loss scale",
            bans_in_use=order_rules.DYNAMIC_LOSS_SCALE,
            metrics=lambda: {"loss_scale": self.loss_scale, "stuck_steps": self.stuck_steps},
        )


@state
class StaticScaleState(NamedTuple):
    loss_scale: jax.Array

    def traits(self) -> Traits:
        return Traits(
            bans_in_use=order_rules.LOSS_SCALE, metrics=lambda: {"loss_scale": self.loss_scale}
        )


_MASTERS = "the master weights (see get_master_weights)"


@state
class MasterState(NamedTuple):
    master: Tree  # `None` for a leaf that is already wide.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.master):
            return Traits()
        return Traits(bans=order_rules.final("master_weights"), keeps=_MASTERS)


@state
class RoundingState(NamedTuple):
    count: jax.Array  # Steps applied, which seed the noise.
    correction: Tree  # The third byte of each 24-bit weight, and `None` for any other.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.correction):
            return Traits(bans=order_rules.final("stochastic_rounding"), steps=("count",))
        return Traits(bans=order_rules.final("master_weights"), steps=("count",), keeps=_MASTERS)


@state
class CompactState(NamedTuple):
    count: jax.Array  # Steps applied, which seed the noise.
    inner_state: Tree  # With a `Quantized` for each field that mirrors the parameters.

    def traits(self) -> Traits:
        return Traits(bans=order_rules.COMPACT, steps=("count",))
