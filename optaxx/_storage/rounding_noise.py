"""The random bits of stochastic rounding.

They are a hash of the step, the array and the entry's position in it. So they need no key, and are
the same on any mesh and after a resume.

Under `lazy`, a rule sees only a block of a table's rows, in an order that depends on the batch and
the mesh. For the same noise as in a dense step, it needs their ids. Since the result depends on
those, they cannot be a hint, which a `jit` would lose. They travel in the state instead: for the
length of its call, `lazy` puts a `CountAndRows` in place of the count of each state that rounds.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx._types import Shape

NEAREST = np.uint32(2**31)
"""In place of noise, this rounds to nearest."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowIds:
    """Where in its table a block is."""

    ids: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})
    table_shape: Shape = dataclasses.field(metadata={"static": True})


class CountAndRows(NamedTuple):
    """A state's count, and by path, the rows of each weight that is only a block."""

    count: jax.Array
    rows: dict[str, RowIds]

    @staticmethod
    def of(field: "jax.Array | CountAndRows") -> "CountAndRows":
        """Reads the field `count` of a state that may round."""
        return field if isinstance(field, CountAndRows) else CountAndRows(field, {})

    def next(self) -> "CountAndRows":
        return CountAndRows(jnp.asarray(optax.safe_increment(self.count)), self.rows)

    def as_field(self) -> "jax.Array | CountAndRows":
        """Undoes `of`."""
        return self if self.rows else self.count


class Seed(NamedTuple):
    """All that the noise of an array depends on."""

    count: jax.Array  # The step.
    stream: int  # A number for each array.
    rows: RowIds | None = None  # If the array is a block of a table.

    def bits(self, shape: Shape) -> jax.Array:
        """A uniform uint32 for each entry."""
        count, stream, rows = self
        position = jnp.zeros(shape, jnp.uint32)
        whole = rows.table_shape[: len(shape)] if rows else shape
        for axis in range(len(shape)):
            index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
            if rows and axis == rows.axis:
                index = jax.lax.broadcast_in_dim(rows.ids.astype(jnp.uint32), shape, (axis,))
            position += index * np.uint32(math.prod(whole[axis + 1 :]) % 2**32)
        # The seed comes last. Added to one axis first, it would be a kernel of its own.
        return _mix(position + _mix(_mix(count.astype(jnp.uint32)) + np.uint32(stream)))

    def salted_bits(self, salt: jax.Array) -> jax.Array:
        """Like `bits`, but other bits where the integer `salt` differs.

        The count starts again at each `init`. With the same noise in every round, most weights
        would never move. Multiples of the golden ratio spread out even consecutive salts.
        """
        return self.bits(salt.shape) + salt.astype(jnp.uint32) * np.uint32(0x9E3779B1)


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
