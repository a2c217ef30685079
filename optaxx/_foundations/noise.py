"""The random bits of stochastic rounding.

They are a hash of the step, the entry's position and the array. So they need no key, and are the
same on any mesh and after a resume.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations.types import Shape
from optaxx._foundations.window import Window

NEAREST = np.uint32(2**31)
"""In place of noise, this rounds to nearest."""


class Seed(NamedTuple):
    """All that the noise of an array depends on."""

    count: jax.Array  # The step.
    stream: int  # A number for each array.
    window: Window | None = None  # The table, if the array is some of its rows.

    def bits(self, shape: Shape) -> jax.Array:
        """A uniform uint32 for each entry."""
        count, stream, window = self
        position, whole = jnp.zeros(shape, jnp.uint32), window.table.shape if window else shape
        for axis in range(len(shape)):
            index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
            if window and axis == window.rows.axis:
                index = jax.lax.broadcast_in_dim(window.rows.ids.astype(jnp.uint32), shape, (axis,))
            position += index * np.uint32(math.prod(whole[axis + 1 :]) % 2**32)
        # The seed comes last. Added to one axis first, it would be a kernel of its own.
        return _mix(position + _mix(_mix(count.astype(jnp.uint32)) + np.uint32(stream)))


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
