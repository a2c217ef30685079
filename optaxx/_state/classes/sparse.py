"""The states of `lazy` and the deferred optimizers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._state import order_rules
from optaxx._state.base import state
from optaxx._state.classes.rules import LearningRateState
from optaxx._state.traits import Does, Traits
from optaxx._types import ByPath, Tree


@state
class LazyState(NamedTuple):
    inner_state: Tree

    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES | Does.BY_ROWS, bans=order_rules.LAZY)


@state
class DeferredState(NamedTuple):
    rate_state: LearningRateState
    trace: Tree
    since: ByPath  # For each row, the step count at which it was current.
    ring: jax.Array  # See `backlog`.
    settled_at: jax.Array  # See `last_settled`.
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


def last_settled(settled_at: ArrayLike) -> jax.Array:
    """The last step count at which every row was current.

    It is stored with its bits inverted, and so is negative. Format version 1 stored it as it is,
    which tells `backlog.due` that such a state's rows take their turns in another order.
    """
    return jnp.maximum(settled_at, jnp.invert(settled_at))


def _deferred(
    state: DeferredState | DeferredAdamState, name: str, rule: str, *steps: str
) -> Traits:
    return Traits(
        Does.KEEPS_GRADIENTS | Does.DEFERS | Does.NEEDS_WHOLE_TABLE,
        bans_in_use=order_rules.deferred(name),
        metrics=lambda: {
            "stale_rows": state.stale_rows,
            "steps_behind": state.rate_state.count - last_settled(state.settled_at),
        },
        steps=("since", *steps),
        together=("ring", "eps", "count", "settled_at"),
        moments=rule,
    )


DEFERRED = DeferredState, DeferredAdamState
