"""Telling from two states whether the call between them took a step."""

import jax
import jax.numpy as jnp
import optax

from optaxx._state import microbatches, search
from optaxx._state.classes import AccumulateState, SkipState, SpikeState
from optaxx._state.traits import Does
from optaxx._types import Tree

_GATES = AccumulateState, SkipState, SpikeState, optax.MultiStepsState, optax.ApplyIfFiniteState


def took_a_step(old_state: Tree, new_state: Tree) -> jax.Array | None:
    """False if a guard skipped the call, or it only added to a window. `None` if neither can be.

    A guard or a window that covers only some of the leaves does not count.
    """
    flags = []
    for (old, _), found in zip(
        *(search.find(x, _GATES) for x in (old_state, new_state)), strict=True
    ):
        if any(search.traits_of(x).does & Does.COVERS_SOME for x in found.around()):
            continue
        match old, found.state:
            case AccumulateState(count=before), AccumulateState(count=after):
                flags.append(after != before)
            case optax.MultiStepsState(gradient_step=before), optax.MultiStepsState() as new:
                flags.append(new.gradient_step != before)
            case _, optax.ApplyIfFiniteState(last_finite=finite):
                flags.append(finite)
            case _, (SkipState() | SpikeState()) as guard:
                if not microbatches.accumulates(guard):  # There, a skipped call may still flush.
                    flags.append(~guard.skipped)
    return jnp.stack(flags).all() if flags else None
