"""What a guard must know when `accumulate` is inside it, and a call is only a microbatch."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxx._state import search
from optaxx._state.classes import AccumulateState
from optaxx._state.traits import Does
from optaxx._types import Shape, Tree


class Microbatch(NamedTuple):
    """The keywords of `accumulate`."""

    weight: jax.Array
    flush: jax.Array

    @staticmethod
    def read(extra: Mapping[str, object]) -> "Microbatch":
        weight = valid_weights("weight", extra.get("weight", 1.0), ())
        return Microbatch(weight, jnp.asarray(extra.get("flush", False), bool))

    @staticmethod
    def bound_for(inner_state: Tree, extra: Mapping[str, object]) -> "Microbatch | None":
        """Returns the keywords, if there are any and they are meant for `accumulate`."""
        given = "weight" in extra or "flush" in extra
        if given and accumulates(inner_state):
            return Microbatch.read(extra)
        return None


def has_gradient(inner_state: Tree, extra: Mapping[str, object]) -> jax.Array | bool:
    """False for a microbatch of weight 0, whose gradient nothing may judge."""
    batch = Microbatch.bound_for(inner_state, extra)
    return True if batch is None else batch.weight > 0


def valid_weights(name: str, value: object, shape: Shape) -> jax.Array:
    """Returns weights in float32, with 0 for any that is not positive and finite."""
    weights = jnp.asarray(value, jnp.float32)
    if weights.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {weights.shape}.")
    return jnp.where((weights > 0) & jnp.isfinite(weights), weights, 0)


def accumulates(state: Tree) -> bool:
    """Whether an optimizer has `accumulate`, and no rule that keeps gradients outside of that.

    Only then is a zero gradient of weight 0 the same to it as no microbatch.
    """
    has_window = False
    for found in search.find(state):
        if any(isinstance(node, AccumulateState) for node in found.around()):
            continue
        if isinstance(found.state, AccumulateState):
            has_window = True
            continue
        keeps_gradients = search.traits_of(found.state).does & Does.KEEPS_GRADIENTS
        if keeps_gradients or isinstance(found.state, optax.MultiStepsState):
            return False
    return has_window
