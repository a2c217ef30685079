"""The states of the wrappers that group, freeze, accumulate, average and prune."""

from typing import NamedTuple, cast

import jax

from optaxx._state.base import state
from optaxx._state.checks import order_rules
from optaxx._state.traits import Does, Exact, ExactByPath, Gate, Traits
from optaxx._types import Tree


@state
class AverageState(NamedTuple):
    count: jax.Array
    clock: jax.Array  # Minus the log of the product of all decays: a whole number and 2**30ths.
    average: Exact  # Each row's, when it last moved.
    seen_whole: ExactByPath  # The clock at that time.
    seen_part: ExactByPath
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.AVERAGES,
            bans=order_rules.AVERAGE,
            steps=("count",),
            together=("clock",),
            keeps="the averaged weights",
        )


@state
class AccumulateState(NamedTuple):
    phase: jax.Array  # Microbatches in this window so far.
    count: jax.Array  # Steps of the inner transformation.
    total: jax.Array  # The sum of this window's weights.
    mean: Exact  # Unused while that is 0.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.WINDOW | Does.GATES | Does.PERIODIC | Does.KEEPS_GRADIENTS,
            bans=order_rules.WINDOW,
            metrics=lambda: {"step": self.count, "microbatches": self.phase},
            gate=Gate("inner_state", lambda old: self.count != cast(AccumulateState, old).count),
            steps=("count",),
            together=("phase", "total"),
        )


@state
class TrainOnlyState(NamedTuple):
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(bans=order_rules.TRAIN_ONLY)


@state
class FrozenState(NamedTuple):
    def traits(self) -> Traits:
        return Traits()


@state
class LayerRatesState(NamedTuple):
    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES)


@state
class LookaheadState(NamedTuple):
    phase: jax.Array  # Steps since the last sync.
    slow: Exact  # Unused at phase 0, where the weights themselves are the slow ones.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES | Does.PERIODIC,
            bans=(
                *order_rules.every_step("lookahead"),
                *order_rules.final("lookahead"),
                *order_rules.LOOKAHEAD,
            ),
            together=("phase",),
            keeps="lookahead's slow weights",
        )


@state
class PruneState(NamedTuple):
    count: jax.Array | None  # `None` if the masks are fixed.
    pruned: Exact  # `None` for a leaf that is spared.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES | Does.PERIODIC,
            bans=order_rules.every_step("prune"),
            bans_in_use=order_rules.PRUNE,
            keeps="the pruning masks",
            steps=("count",),
        )


@state
class StackState(NamedTuple):
    # That of one layer, stacked. The counts and settings, which all layers share, are kept once.
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(Does.COVERS_SOME, bans=order_rules.STACK)
