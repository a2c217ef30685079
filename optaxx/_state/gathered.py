"""A sparse gradient's dense form, as a gather that XLA never has to store.

Rows that are scattered onto zeros make an array as large as the table. A gather becomes part of the
loop that reads it. For the ids 3 and 1 of a table with four rows:

    sums  = [g1, g3, zeros]
    place = [2, 0, 2, 1]        # One integer for each row of the table.
    dense = sums[place]

On a CPU, XLA stores even a gather if two loops read it. So each reader asks for it `again`, and
gets an equal gather that XLA cannot see to be equal. Only speed and memory depend on that.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import widen
from optaxx._state.checks.origins import Notes
from optaxx._tables.arithmetic import in_order
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, ids_of, is_sparse, view_of

_RECIPES = Notes[Callable[[], jax.Array]]()


def dense(x: Leaf, table: jax.Array) -> jax.Array:
    """Returns a widened dense leaf. A sparse one takes the sharding of `table`."""
    if not is_sparse(x):
        return widen(x)
    if not is_gathered(x, table):
        return jnp.zeros_like(widen(table)) + x

    merged = in_order(x)
    view = view_of(x)
    ids = ids_of(merged)
    place = jnp.full(view.size, ids.size, jnp.int32)
    place = place.at[ids].set(jnp.arange(ids.size, dtype=jnp.int32), mode="drop")
    place = place.reshape([x.shape[axis] for axis in view.axes])
    sums = merged.values.astype(jnp.result_type(widen(table), merged.dtype))
    zero_rows = itertools.count(1)

    def gather() -> jax.Array:
        padding = [(0, 0)] * sums.ndim
        padding[view.axis] = 0, next(zero_rows)
        index = (slice(None),) * view.axis + (place,)
        padded = jnp.pad(sums, padding)
        return padded.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return _made_by(gather)


def is_gathered(x: IndexedSlices, table: jax.Array) -> bool:
    """Whether a gather is the cheaper way to the dense form."""
    ids = ids_of(x)
    is_fused = isinstance(table, jax.core.Tracer) and meshes.mesh_of(table, ids).empty
    if not is_fused or jax.export.is_symbolic_dim(ids.size):
        return False
    view = view_of(x)
    return math.prod(view.row_shape) > 1 and 0 < 4 * ids.size <= view.size


def again(x: jax.Array) -> jax.Array:
    """Returns the same values, for another loop to read."""
    recipe = _RECIPES.get(x)
    return x if recipe is None else _made_by(recipe)


def is_repeatable(x: Leaf) -> bool:
    return _RECIPES.get(x) is not None


def plus(x: Leaf, term: jax.Array) -> jax.Array:
    """Returns `x + term`, which can be had `again` if `x` can."""
    if is_sparse(x) and is_gathered(x, term):
        x = dense(x, term)
    if is_sparse(x) or not is_repeatable(x):
        return x + term
    return _made_by(lambda: again(x) + term)


def _made_by(recipe: Callable[[], jax.Array]) -> jax.Array:
    x = recipe()
    _RECIPES.put(x, recipe)
    return x
