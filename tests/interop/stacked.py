"""The run behind `stacked/`: version 1's int8 state of a narrow stacked leaf. Never write it again.

It has one scale for each layer, where there is now one for each row.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import optaxx as ox
from tests import helpers as h

FOLDER = Path(__file__).parent / "stacked"
TX, SHAPES = ox.adam(0.1, state_dtype=jnp.int8), {"layers": (2, 128, 16)}


def fresh():
    return TX.init(h.tree(0, shapes=SHAPES))


def moments(state):
    exported = ox.interop.export_state(state, h.tree(0, shapes=SHAPES), "torch")
    return {k: np.array(x) for k, x in exported.items()}
