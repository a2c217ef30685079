"""The random bits of stochastic rounding.

They are a hash of the step, the array and the entry's position in it. So they need no key, and are
the same on any mesh and after a resume.

A hash for each entry would add a tenth to an int8 step on a CPU. So only each line along the
last axis is hashed, to `a` and `b`, and its entry `j` gets `a + b*j`. Each entry's noise is still
uniform, and any two are independent, which is all that the mean and the variance of an error depend
on.

Under `lazy`, a rule sees only a block of a table's rows, in an order that depends on the batch and
the mesh. For the same noise as in a dense step, it needs their ids. Since the result depends on
those, they cannot be a hint, which a `jit` would lose. They travel in the state instead: for the
length of its call, `lazy` puts a `CountAndRows` in place of the count of each state that rounds.
`per_layer` does the same with the number of the layer, so that layers do not share their noise.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx._dtypes import dtype_of, has_half
from optaxx._state import base, search
from optaxx._state.classes import CompactState, LearningRateState, RoundingState
from optaxx._state.traits import Does
from optaxx._tables.sharded_rows import Rows
from optaxx._tables.views import View
from optaxx._types import Shape, Tree

NEAREST = np.uint32(2**31)
"""In place of noise, this rounds to nearest."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowIds:
    """Where in its table a block is."""

    ids: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})
    table_shape: Shape = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(rows: Rows, shape: Shape) -> "RowIds":
        """Returns where some rows of an array are. A stack counts as its flat table."""
        return RowIds(rows.ids, rows.axis, View(shape, rows.axis, rows.depth).flat_shape)


class CountAndRows(NamedTuple):
    """A state's count, and the rows of each weight that is only a block.

    The rows go by the path of their weight. For `compact_state`, which may not know whose its
    arrays are, they go by the path of each array within that state.
    """

    count: jax.Array
    rows: dict[str, RowIds]
    layer: jax.Array | None = None

    @staticmethod
    def of(field: "jax.Array | CountAndRows") -> "CountAndRows":
        """Reads the field `count` of a state that may round."""
        return field if isinstance(field, CountAndRows) else CountAndRows(field, {})

    def next(self) -> "CountAndRows":
        return self._replace(count=jnp.asarray(optax.safe_increment(self.count)))

    def as_field(self) -> "jax.Array | CountAndRows":
        """Undoes `of`."""
        return self if self.rows or self.layer is not None else self.count

    def seed(self, stream: int | np.uint32 | jax.Array, rows: RowIds | None) -> "Seed":
        return Seed(self.count, stream, rows, self.layer)


def seeds_rounding(field: search.Field, params: Tree) -> bool:
    """Whether a field is the count from which its state draws the noise of rounding."""
    if field.name != "count" or not base.is_ours(field.state):
        return False
    if isinstance(field.state, LearningRateState):
        return has_half(params)
    if isinstance(field.state, RoundingState | CompactState):
        return True
    is_narrow = any(dtype_of(x).itemsize < 4 for x in jax.tree.leaves(field.state))
    return is_narrow and Does.ROUNDS_SLOTS in field.state.traits().does


class Seed(NamedTuple):
    """All that the noise of an array depends on."""

    count: jax.Array  # The step.
    stream: int | np.uint32 | jax.Array  # A number for each array.
    rows: RowIds | None = None  # If the array is a block of a table.
    layer: jax.Array | None = None  # If the array is one layer of a stack.

    def bits(self, shape: Shape) -> jax.Array:
        """Returns a uniform uint32 for each entry."""
        count, stream, rows, layer = self
        table_shape = rows.table_shape[: len(shape)] if rows else shape

        def index(axis: int) -> jax.Array:
            if rows and axis == rows.axis:
                return jax.lax.broadcast_in_dim(rows.ids.astype(jnp.uint32), shape, (axis,))
            return jax.lax.broadcasted_iota(jnp.uint32, shape, axis)

        column = index(len(shape) - 1) if shape else jnp.zeros((), jnp.uint32)
        # Zeros. If XLA knew that, a GPU would hash the lines in a kernel of their own.
        line = column >> 31
        for axis in range(len(shape) - 1):
            stride = math.prod(table_shape[axis + 1 : -1])
            line += index(axis) * np.uint32(stride % 2**32)
        # The seed comes last. Added to one axis first, it would be a kernel of its own.
        seed = _mix(_mix(count.astype(jnp.uint32)) + jnp.uint32(stream))
        if layer is not None:
            seed = _mix(seed + _mix(~layer.astype(jnp.uint32)))
        start = _mix(line + seed)
        return start + _mix(~start) * column

    def salted_bits(self, salt: jax.Array) -> jax.Array:
        """Like `bits`, but other bits where the integer `salt` differs.

        The count starts again at each `init`. With the same noise in every round, most weights
        would never move. Multiples of the golden ratio spread out even consecutive salts.
        """
        return self.bits(salt.shape) + salt.astype(jnp.uint32) * np.uint32(0x9E3779B1)


@jax.custom_jvp
def cut_to_bfloat16(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Adds noise to the lower half of a float32, and cuts it off. The upper half is a bfloat16."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    noisy = jnp.where(jnp.isfinite(x), bits + (noise >> 16), bits)
    return jax.lax.bitcast_convert_type(noisy & np.uint32(0xFFFF0000), jnp.float32)


cut_to_bfloat16.defjvps(lambda dx, *_: dx, None)  # On average it changes nothing.


def _mix(x: jax.Array) -> jax.Array:
    """Applies the 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
