"""The state of every transformation, and what each says about itself.

Users' checkpoints hold these trees, so the fields' names, order and dtypes are a file
format. A change needs a new format version and a migration.
"""

from typing import Generic, NamedTuple

import jax

from optaxx._foundations import bans, traits
from optaxx._foundations.notes import state
from optaxx._foundations.traits import Does, Traits
from optaxx._foundations.types import ByPath, T, Tree


class Quantized(NamedTuple, Generic[T]):
    """What takes the place of a moment under `state_dtype=int8`. See `codes`.

    In a state, both are trees like the parameters. A leaf that is kept as floats has no scales.
    """

    codes: T
    scales: T  # Shaped as the first axes of the codes are.


@state
class AdamState(NamedTuple):
    count: jax.Array
    mu: Tree
    nu: Tree  # Negative for `latecomers`, as in RAdam and deferred Adam.
    betas: jax.Array  # (b1, b2), which an export needs for Paddle's powers.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adam")


@state
class AdamaxState(NamedTuple):
    count: jax.Array
    mu: Tree
    nu: Tree  # The infinity norm.
    betas: jax.Array

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adamax")


@state
class RAdamState(NamedTuple):
    count: jax.Array
    mu: Tree
    nu: Tree
    betas: jax.Array

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "radam")


@state
class MomentumState(NamedTuple):
    count: jax.Array
    trace: Tree

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "momentum")


@state
class AdagradState(NamedTuple):
    count: jax.Array
    sum_of_squares: Tree  # If it is row-wise, a matrix has one number a row.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adagrad")


@state
class TrustRatioState(NamedTuple):
    trust_ratios: ByPath  # Of the last step.

    def traits(self) -> Traits:
        return Traits(Does.READS_ALL_ROWS | Does.CHANGES_UPDATES)


@state
class LearningRateState(NamedTuple):
    count: jax.Array
    last_rate: jax.Array  # Before the first step, the rate that it will use.

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES,
            metrics=lambda: {"step": self.count, "learning_rate": self.last_rate},
            steps=("count",),
        )


@state
class DeferredState(NamedTuple):
    rate_state: LearningRateState
    trace: Tree
    since: ByPath  # For each row, the step count at which it was current.
    ring: jax.Array  # See `backlog`.
    settled_at: jax.Array  # The step count at which every row was.
    stale_rows: jax.Array  # Rows whose gradient came before their catch-up, in all.

    def traits(self) -> Traits:
        return _deferred(self, "deferred_momentum", "momentum")


@state
class DeferredAdamState(NamedTuple):
    count: jax.Array
    mu: Tree
    nu: Tree
    betas: jax.Array
    eps: jax.Array
    decays: ByPath  # 1 for a leaf that decays, and 0 for another.
    rate_state: LearningRateState
    since: ByPath  # This and the rest are as in `DeferredState`.
    ring: jax.Array
    settled_at: jax.Array
    stale_rows: jax.Array

    def traits(self) -> Traits:
        return _deferred(self, "deferred_adam", "adam", "count")


def _deferred(
    state: DeferredState | DeferredAdamState, name: str, rule: str, *steps: str
) -> Traits:
    return Traits(
        Does.KEEPS_GRADIENTS | Does.DEFERS | Does.NEEDS_WHOLE_TABLE,
        bans_in_use=bans.deferred(name),
        metrics=lambda: {
            "stale_rows": state.stale_rows,
            "steps_behind": state.rate_state.count - state.settled_at,
        },
        steps=("since", "settled_at", *steps),
        moments=rule,
    )


DEFERRED = DeferredState, DeferredAdamState


@state
class ClipState(NamedTuple):
    grad_norm: jax.Array  # Before clipping.

    def traits(self) -> Traits:
        return Traits(metrics=lambda: {"grad_norm": self.grad_norm})


@state
class SkipState(NamedTuple):
    skipped: jax.Array  # Whether the last step was.
    skipped_steps: jax.Array
    grad_norm: jax.Array
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.SKIPS | Does.CHECKS_OVERFLOW,
            bans=bans.OVERFLOW_CHECK,
            bans_in_use=bans.OVERFLOW_CHECK_IN_USE,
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
    in_a_row: jax.Array
    seen: jax.Array  # How many norms the mean covers.
    mean_norm: jax.Array
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.SKIPS,
            bans=bans.OVERFLOW_CHECK,
            metrics=lambda: {"spike": self.in_a_row > 0, "skipped_spikes": self.spikes},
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
            bans_in_use=bans.DYNAMIC_LOSS_SCALE,
            metrics=lambda: {"loss_scale": self.loss_scale, "stuck_steps": self.stuck_steps},
        )


@state
class StaticScaleState(NamedTuple):
    loss_scale: jax.Array

    def traits(self) -> Traits:
        return Traits(bans_in_use=bans.LOSS_SCALE, metrics=lambda: {"loss_scale": self.loss_scale})


_MASTERS = "the master weights (see get_master_weights)"


@state
class MasterState(NamedTuple):
    master: Tree  # `None` for a leaf that is already wide.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.master):
            return Traits()
        return Traits(bans=bans.final("master_weights"), keeps=_MASTERS)


@state
class RoundingState(NamedTuple):
    count: jax.Array  # It seeds the noise.
    correction: Tree  # The third byte of each 24-bit weight, and `None` for any other.
    inner_state: Tree

    def traits(self) -> Traits:
        if not jax.tree.leaves(self.correction):
            return Traits(bans=bans.final("stochastic_rounding"), steps=("count",))
        return Traits(bans=bans.final("master_weights"), steps=("count",), keeps=_MASTERS)


@state
class AverageState(NamedTuple):
    count: jax.Array
    clock: jax.Array  # Minus the log of the product of all decays: a whole number and 2**30ths.
    average: Tree  # Each row's, when it last moved.
    seen_whole: ByPath  # The clock at that time.
    seen_part: ByPath
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.AVERAGES, bans=bans.AVERAGE, steps=("count",), keeps="the averaged weights"
        )


@state
class AccumulateState(NamedTuple):
    phase: jax.Array  # Microbatches in this window so far.
    count: jax.Array  # Steps of the inner transformation.
    total: jax.Array  # The sum of this window's weights.
    mean: Tree  # Unused while that is 0.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.GATES | Does.PERIODIC | Does.KEEPS_GRADIENTS,
            metrics=lambda: {"step": self.count, "microbatches": self.phase},
            steps=("count",),
        )


@state
class TrainOnlyState(NamedTuple):
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(bans=bans.TRAIN_ONLY)


@state
class LeafNormsState(NamedTuple):
    grad_norm: ByPath
    update_norm: ByPath
    weight_norm: ByPath
    overflowed: ByPath
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(bans=bans.LEAF_NORMS)


@state
class DecayState(NamedTuple):
    count: jax.Array  # Only a decay with a schedule has this state.

    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES, steps=("count",))


@state
class LayerRatesState(NamedTuple):
    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES)


@state
class LookaheadState(NamedTuple):
    phase: jax.Array  # Steps since the last sync.
    slow: Tree  # Unused at phase 0, where the weights themselves are the slow ones.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES | Does.PERIODIC,
            bans=bans.every_step("lookahead") + bans.final("lookahead"),
            keeps="lookahead's slow weights",
        )


@state
class PruneState(NamedTuple):
    count: jax.Array | None  # `None` if the masks are fixed.
    pruned: Tree  # `None` for a leaf that is spared.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES | (Does.NOTHING if self.count is None else Does.PERIODIC),
            bans=bans.every_step("prune"),
            bans_in_use=bans.PRUNE,
            keeps="the pruning masks",
            steps=("count",),
        )


@state
class Progress(NamedTuple):
    """How a series of evaluations is going.

    Attributes:
        best: The best value so far.
        since_best: The number of evaluations since that one.
        is_best: Whether the latest value is the best.
    """

    best: jax.Array
    since_best: jax.Array
    is_best: jax.Array

    def traits(self) -> Traits:
        return Traits()


@state
class PlateauState(NamedTuple):
    scale: jax.Array
    progress: Progress

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES,
            metrics=lambda: {"plateau_scale": self.scale},
            keeps="the plateau's progress",
        )


@state
class StoppingState(NamedTuple):
    """The state of `EarlyStopping`.

    Attributes:
        reason: The value of a `StopReason`, which is 0 while the run should go on.
        hours: The time that the run has taken.
        loss: The progress of the loss.
        score: The progress of the score.
    """

    reason: jax.Array
    hours: jax.Array
    loss: Progress
    score: Progress

    def traits(self) -> Traits:
        return Traits()


@state
class FrozenState(NamedTuple):
    def traits(self) -> Traits:
        return Traits()


@state
class LazyState(NamedTuple):
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES, bans=bans.LAZY)
