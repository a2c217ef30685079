"""The steps that idle rows owe under deferred momentum.

Without a gradient, a step maps a row's `(weight, velocity)` by a 2x2 matrix. A ring keeps,
for each of the last `RING` steps, the product of the matrices since. Its top-left entry is
stored less 1, so that it gives the change in the weight, and a tiny decay is not rounded
away.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations import rows
from optaxx._foundations.dtypes import finite_part

RING = 2048
"""The ring's length. Each step settles `1/RING` of the rows, so that none outlives it."""

Pair = tuple[jax.Array, jax.Array]

_NO_STEPS = ((0, 0), (0, 1))


def empty_ring(dtype: np.dtype) -> jax.Array:
    """A ring in which nothing is owed."""
    return jnp.tile(jnp.array(_NO_STEPS, dtype), (RING, 1, 1))


def advance(
    ring: jax.Array, count: jax.Array, idle_step: Callable[[jax.Array, jax.Array], Pair]
) -> jax.Array:
    """The ring after step `count`, which does `change, v = idle_step(w, v)`."""
    moved, velocity = ring[:, 0], ring[:, 1]
    change, velocity = idle_step(moved + jnp.array([[1, 0]], ring.dtype), velocity)
    ring = jnp.stack([moved + change, velocity], axis=1)
    return ring.at[count % RING].set(jnp.array(_NO_STEPS, ring.dtype))


def settle(ring: jax.Array, since: jax.Array, w: jax.Array, v: jax.Array) -> Pair:
    """The change owed to rows that were current after `since` steps, and their velocity."""
    matrix = rows.take(ring.reshape(RING, 4).astype(v.dtype), since % RING)
    a, b, c, d = (x.reshape(-1, *[1] * (w.ndim - 1)) for x in matrix.T)
    w = finite_part(w)
    return a * w + b * v, c * w + d * v


def due(count: jax.Array, size: int) -> jax.Array:
    """The ids whose turn it is to be settled."""
    share = -(-size // RING)
    return count % RING * share + jnp.arange(share, dtype=jnp.int32)


def stamp(since: jax.Array, count: jax.Array) -> jax.Array:
    """`count` for each row. Depending on the old stamps lets XLA overwrite them in place."""
    return jnp.maximum(since, count)
