"""The states that watch a run."""

from typing import NamedTuple

import jax

from optaxx._state.base import state
from optaxx._state.checks import order_rules
from optaxx._state.traits import Does, ExactByPath, Traits
from optaxx._types import Tree


@state
class LeafNormsState(NamedTuple):
    grad_norm: ExactByPath
    update_norm: ExactByPath
    weight_norm: ExactByPath
    overflowed: ExactByPath
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(bans=order_rules.LEAF_NORMS)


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
        return Traits(together=("best", "since_best"))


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
