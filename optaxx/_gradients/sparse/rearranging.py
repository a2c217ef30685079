"""Padding, cutting, reshaping and transposing the array that some slices stand for.

Each of these gives the ids new numbers, and does to the slices whatever happens within a row.
Bags stay bags.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._gradients.interpreter import NotSparseError
from optaxx._tables.bags import Bags
from optaxx._tables.indexed_slices import (
    IndexedSlices,
    bags_of,
    by_depth,
    from_bags,
    ids_of,
    in_view,
    view_of,
)
from optaxx._tables.views import View
from optaxx._types import Shape

Corner = Sequence[int | jax.Array]

_TOO_LARGE = "its tables have 2**31 rows or more in all"


def padded(x: IndexedSlices, config: Sequence[tuple[int, int, int]], shape: Shape) -> IndexedSlices:
    """Returns `lax.pad` of `x` with zeros, which has this shape."""

    def new_index(axis: int, index: jax.Array) -> jax.Array:
        low, _, gap = config[axis]
        return low + index * (gap + 1)

    def new_rows(rows: jax.Array) -> jax.Array:
        within_a_row = [config[axis] for axis in view_of(x).other_axes]
        return jax.lax.pad(rows, x.dtype.type(0), [(0, 0, 0), *within_a_row])

    return _moved(x, shape, new_index, new_rows)


def placed(x: IndexedSlices, corner: Corner, shape: Shape) -> IndexedSlices:
    """Returns zeros of this shape, with `x` written into them at a corner."""
    other_axes = view_of(x).other_axes

    def new_rows(rows: jax.Array) -> jax.Array:
        zeros = jnp.zeros((rows.shape[0], *(shape[axis] for axis in other_axes)), rows.dtype)
        if zeros.shape == rows.shape:
            return rows
        starts = [0, *(corner[axis] for axis in other_axes)]
        return jax.lax.dynamic_update_slice(zeros, rows, [jnp.int32(start) for start in starts])

    return _moved(x, shape, lambda axis, index: index + corner[axis], new_rows)


def cut(x: IndexedSlices, corner: Corner, shape: Shape) -> IndexedSlices:
    """Returns the part of `x` that has this corner and shape."""

    def new_rows(rows: jax.Array) -> jax.Array:
        for place, axis in enumerate(view_of(x).other_axes, 1):
            rows = jax.lax.dynamic_slice_in_dim(rows, corner[axis], shape[axis], place)
        return rows

    return _moved(x, shape, lambda axis, index: index - corner[axis], new_rows)


def reshaped(x: IndexedSlices, shape: Shape) -> IndexedSlices:
    """Returns `x` in another shape, in which its rows must still be rows."""
    x = by_table_and_row(x)
    old = view_of(x)
    new = View.along(shape, range(len(shape) - len(old.row_shape)))
    if old.axis or new is None or new.row_shape != old.row_shape:
        raise NotSparseError("it is reshaped before the lookup, in a way that changes its rows")
    return in_view(x, new)


def by_table_and_row(x: IndexedSlices) -> IndexedSlices:
    """Returns `stack[:, ids]` as those rows of each table. Other slices stay as they are."""
    return by_depth(x, 2) if view_of(x).axis and x.ndim > 2 else x


def transposed(x: IndexedSlices, permutation: Sequence[int]) -> IndexedSlices:
    """Returns `x` with its axes permuted. Those that name its rows must still be able to."""
    old = view_of(x)
    shape = tuple(x.shape[axis] for axis in permutation)
    new = View.along(shape, [place for place, axis in enumerate(permutation) if axis in old.axes])
    if new is None:
        raise NotSparseError("its axes are permuted before the lookup")

    bags = replicated_bags(x)
    indices = dict(zip(old.axes, old.indices(bags.ids), strict=True))
    ids = new.ids([indices[permutation[axis]] for axis in new.axes])
    within_a_row = [1 + old.other_axes.index(permutation[axis]) for axis in new.other_axes]
    return from_bags(bags._replace(ids=ids, values=bags.values.transpose(0, *within_a_row)), new)


def stacked(x: IndexedSlices, shape: Shape) -> IndexedSlices:
    """Returns a stack of tables, from slices that a scan has stacked, one round for each table."""
    table = view_of(x)
    if table.axis:
        raise NotSparseError("a scan runs over its tables, and looks those up by column")
    stack = View.along(shape, range(table.depth + 1))
    if stack is None:
        raise NotSparseError(_TOO_LARGE)
    ids = ids_of(x)
    first_rows = jnp.arange(shape[0], dtype=jnp.int32) * table.size
    first_rows = jnp.expand_dims(first_rows, range(1, ids.ndim))
    return in_view(x, stack, jnp.where(ids < table.size, first_rows + ids, stack.size))


def split_like(x: IndexedSlices, table: jax.Array) -> IndexedSlices:
    """Returns the slices, with the ids split as the table's rows and the rest as its columns."""
    mesh = meshes.mesh_of(table)
    if not mesh.explicit_axes:
        return x
    view = view_of(x)
    spec = meshes.spec_of(table)
    row_axes = meshes.joined([spec[axis] for axis in view.axes])
    bags = bags_of(x, row_axes, mesh)
    values = meshes.reshard(bags.values, [row_axes, *(spec[d] for d in view.other_axes)], mesh)
    return from_bags(bags._replace(values=values), view)


def _moved(
    x: IndexedSlices,
    shape: Shape,
    new_index: Callable[[int, jax.Array], jax.Array],
    new_rows: Callable[[jax.Array], jax.Array],
) -> IndexedSlices:
    """Returns slices whose rows are named by the same axes of an array of another shape."""
    old = view_of(x)
    new = View.along(shape, old.axes)
    if new is None:
        raise NotSparseError(_TOO_LARGE)
    bags = replicated_bags(x)
    indices = []
    for axis, index in zip(old.axes, old.indices(bags.ids), strict=True):
        indices.append(new_index(axis, index).astype(jnp.int32))
    ids = jnp.where(bags.ids < old.size, new.ids(indices), new.size)
    return from_bags(bags._replace(ids=ids, values=new_rows(bags.values)), new)


def replicated_bags(x: IndexedSlices) -> Bags:
    """Returns the bags with no explicit mesh axis, of which each operation would have to know."""
    return jax.tree.map(meshes.replicate, bags_of(x))
