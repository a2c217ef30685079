"""Wide copies of the weights, kept in the state."""

import jax
import jax.numpy as jnp

from optaxx._foundations.dtypes import is_half, wide_dtype, widen
from optaxx._foundations.memo import Memo
from optaxx._foundations.owned import Rows

SOURCES = Memo[tuple[jax.Array, jax.Array]]("copy and weight")
"""The two arguments of `refreshed` that gave a table."""


def wide_copy(weight: jax.Array) -> jax.Array:
    """A real copy: `astype` may return the same buffer, which could not be donated."""
    return jnp.array(weight, wide_dtype(weight), copy=True)


def refreshed(copy: jax.Array, weight: jax.Array) -> jax.Array:
    """The weight, with the extra digits of `copy` wherever that still rounds to it.

    Elsewhere the weight was changed from outside, say by loading it, and so it wins.
    """
    if not is_half(weight):
        return widen(weight)
    # As bits: XLA may compare half floats in float32, and drop the rounding as redundant.
    bits = jnp.dtype(f"uint{8 * weight.dtype.itemsize}")
    same = copy.astype(weight.dtype).view(bits) == weight.view(bits)
    return jnp.where(same, copy, widen(weight))


def weight_rows(table: jax.Array, at: Rows) -> jax.Array:
    """`at.take` for a weight. Of a `refreshed` one, it refreshes those rows alone.

    On a TPU, XLA would compute the whole table first.
    """
    if sources := SOURCES.get(table):
        return refreshed(*map(at.take, sources))
    return at.take(table)
