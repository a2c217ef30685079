"""The states of `lazy` and the deferred optimizers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._state.base import state
from optaxx._state.checks import order_rules
from optaxx._state.classes.rules import LearningRateState
from optaxx._state.traits import Does, ExactByPath, Means, Squares, Stamps, Traits
from optaxx._types import Tree


@state
class LazyState(NamedTuple):
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES | Does.BY_ROWS, bans=order_rules.LAZY)


class Settled(NamedTuple):
    """The field `settled_at` of a deferred optimizer, which the released format gives two meanings.

    Version 1 stored a step count as it is. Version 2 inverts its bits, which makes it negative.
    """

    stored: jax.Array

    @staticmethod
    def at(count: jax.Array) -> "Settled":
        return Settled(~count)

    def count(self) -> jax.Array:
        """Returns the last step count at which every row was current."""
        return jnp.maximum(self.stored, ~self.stored)

    def has_turns_by_id(self) -> jax.Array:
        """Whether the rows take their turns as in version 2. See `backlog.due`."""
        return self.stored < 0


@state
class DeferredState(NamedTuple):
    rate_state: LearningRateState
    trace: Means
    since: Stamps  # For each row, the step count at which it was current.
    ring: jax.Array  # See `backlog`.
    settled_at: jax.Array  # Read it through `settled`.
    stale_rows: jax.Array  # Rows whose gradient came before their catch-up, in all.

    def settled(self) -> Settled:
        return Settled(self.settled_at)

    def traits(self) -> Traits:
        return _deferred(self, "deferred_momentum", "momentum")


@state
class DeferredAdamState(NamedTuple):
    count: jax.Array
    mu: Means
    nu: Squares
    betas: jax.Array
    eps: jax.Array
    decays: ExactByPath  # 1 for a leaf that decays, and 0 for another.
    rate_state: LearningRateState
    since: Stamps  # This and the rest are as in `DeferredState`.
    ring: jax.Array
    settled_at: jax.Array
    stale_rows: jax.Array

    def settled(self) -> Settled:
        return Settled(self.settled_at)

    def traits(self) -> Traits:
        return _deferred(self, "deferred_adam", "adam", "count")


def _deferred(
    state: DeferredState | DeferredAdamState, name: str, rule: str, *steps: str
) -> Traits:
    return Traits(
        Does.KEEPS_GRADIENTS | Does.DEFERS | Does.NEEDS_WHOLE_TABLE,
        bans_in_use=order_rules.deferred(name),
        metrics=lambda: {
            "stale_rows": state.stale_rows,
            "steps_behind": state.rate_state.count - state.settled().count(),
        },
        steps=("since", *steps),
        together=("ring", "eps", "count", "settled_at"),
        moments=rule,
    )


DEFERRED = DeferredState, DeferredAdamState
