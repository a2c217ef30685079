"""The runs behind `marked/`, which release 0.2 saved. Never write those files again.

The leaf "new" joined each Adam after 2,000 steps, so that release marked it in the sign of `nu`.
"""

from pathlib import Path

import jax.numpy as jnp
import optax

import optaxx as ox

FOLDER = Path(__file__).parent / "marked"
WEIGHTS = {"new": jnp.zeros((64, 64)), "old": jnp.zeros((4, 2))}
OPTIMIZERS = {
    "adam": ox.adam(1.0),
    "radam": ox.radam(1.0),
    "int8": ox.adam(1.0, state_dtype=jnp.int8),
    "deferred": ox.deferred_adam(1.0),
}


def injected_lookahead(**settings):
    make = optax.inject_hyperparams(ox.lookahead, static_args="fast_optimizer")
    return make(ox.sgd(0.1), **settings)
