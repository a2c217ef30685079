"""The slices that one scatter in a backward pass adds to a table."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optaxx._backends import meshes
from optaxx._gradients.interpreter import KEEPS_VALUES, Node, NotSparseError
from optaxx._gradients.sparse.lookups import Indexing, valid_start
from optaxx._gradients.sparse.rearranging import by_table_and_row, replicated_bags
from optaxx._tables.bags import Bags
from optaxx._tables.indexed_slices import IndexedSlices, from_bags, view_of
from optaxx._tables.views import View
from optaxx._types import Shape


class Factors(NamedTuple):
    """The updates of a scatter, as a part that many ids share, times a number for each id."""

    node: Node
    weights: jax.Array | None


def slices_of(eqn: JaxprEqn, operands: Sequence[Node], shape: Shape) -> IndexedSlices:
    """Returns what a `scatter`, `scatter-add` or `dynamic_update_slice` writes."""
    if eqn.primitive.name == "dynamic_update_slice":
        corner = corner_of(operands, shape)
        starts = {axis: start[None] for axis, start in enumerate(corner)}
        return _windows(starts, operands[1].value[None], shape)

    _, indices, updates = operands
    indexing = Indexing.of_scatter(eqn)
    view = indexing.view(len(indices.shape) - 1)
    if view is not None:
        return _whole_rows(indexing.ids(indices.typed(), view), updates, view)

    count = math.prod(indices.shape[:-1])
    starts = {axis: x.ravel() for axis, x in indexing.starts(indices.replicated()).items()}
    batch_axes = [d for d in range(len(updates.shape)) if d not in indexing.window_axes]
    windows = updates.replicated().transpose(*batch_axes, *indexing.window_axes)
    return _windows(starts, windows.reshape(count, *indexing.window), shape)


def rows_of_tables(eqn: JaxprEqn, numbers: Node, rows: IndexedSlices) -> IndexedSlices:
    """Returns what a scatter of whole tables into a stack adds, given those tables as slices.

    For `stack[[5, 2]]`, row 7 of the second of the two tables is row `(2, 7)` of the stack.
    """
    indexing = Indexing.of_scatter(eqn)
    shape = indexing.shape
    starts = indexing.starts(numbers.replicated())
    tables = _view_for(list(starts), indexing.window, shape)
    rows = by_table_and_row(rows)
    row_shape = view_of(rows).row_shape

    has_whole_tables = indexing.window == (1,) * tables.depth + tables.row_shape
    are_in_order = all(axis >= len(numbers.shape) - 1 for axis in indexing.window_axes)
    are_rows_of_them = 0 < len(row_shape) < len(tables.row_shape)
    whole = View.along(shape, range(len(shape) - len(row_shape)))
    if not (has_whole_tables and are_in_order and are_rows_of_them) or whole is None:
        raise NotSparseError("its tables are not looked up by row")

    zeros = jnp.zeros(numbers.shape[:-1], jnp.int32)
    table_ids = tables.ids([starts.get(axis, zeros) for axis in tables.axes])
    for axis in starts.keys() - {*tables.axes}:  # A window that sticks out is dropped.
        table_ids = jnp.where(starts[axis] == 0, table_ids, tables.size)

    size = whole.size // tables.size
    bags = replicated_bags(rows)
    table_ids = table_ids.ravel().at[bags.ids // size].get(mode="fill", fill_value=tables.size)
    ids = jnp.where(table_ids < tables.size, table_ids * size + bags.ids % size, whole.size)
    return from_bags(bags._replace(ids=ids), whole)


def corner_of(operands: Sequence[Node], shape: Shape) -> list[jax.Array]:
    """Returns where a `dynamic_update_slice` with these operands writes."""
    _, update, *starts = operands
    corner = []
    for start, length, written in zip(starts, shape, update.shape, strict=True):
        corner.append(valid_start(jnp.asarray(start.value), length - written, clamps=True))
    return corner


def _whole_rows(ids: jax.Array, updates: Node, view: View) -> IndexedSlices:
    """Returns a row for each id. If the ids along the last axis share one, it is kept once."""
    bag_axis = ids.ndim - 1
    factors = None
    if ids.ndim > 1 and ids.size:
        factors = factor(updates, ids.ndim, lambda x: x.is_constant_along(bag_axis))
    if factors is None:
        return bagged(ids[..., None], updates.typed(), None, view)
    values = _first(jnp.broadcast_to(factors.node.typed(), updates.shape), [bag_axis])
    return bagged(ids, values.astype(updates.value.dtype), factors.weights, view)


def factor(updates: Node, batch_axes: int, is_shared: Callable[[Node], bool]) -> Factors | None:
    """Splits `updates`, whose first axes count the ids, if they have a shared part."""
    if is_shared(updates):
        return Factors(updates, None)
    copies = updates.primitive in (*KEEPS_VALUES, "convert_element_type")
    if copies and not jnp.iscomplexobj(updates.operands[0].value):
        return factor(updates.operands[0], batch_axes, is_shared)
    if updates.primitive != "mul" or jnp.iscomplexobj(updates.value):
        return None
    row_axes = range(batch_axes, len(updates.shape))
    for a, b in (updates.operands, updates.operands[::-1]):
        if is_shared(a) and all(map(b.is_constant_along, row_axes)):
            return Factors(a, _first(jnp.broadcast_to(b.typed(), updates.shape), row_axes))
    return None


def bagged(
    ids: jax.Array, values: jax.Array, weights: jax.Array | None, view: View
) -> IndexedSlices:
    """Returns slices from ids of shape `[..., bag]`, and one row of values for each bag."""
    axes = meshes.joined(meshes.spec_of(ids)[:-1])
    bags = Bags(ids, values, weights).unstacked(axes, meshes.mesh_of(ids, values))
    return from_bags(bags, view)


def _first(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns the first entry along axes on which `x` is constant."""
    spec = [() if d in axes else entry for d, entry in enumerate(meshes.spec_of(x))]
    x = meshes.reshard(x, spec, meshes.mesh_of(x))
    return x[tuple(0 if d in axes else slice(None) for d in range(x.ndim))]


def _windows(starts: Mapping[int, jax.Array], windows: jax.Array, shape: Shape) -> IndexedSlices:
    """Returns slices from `windows[i]`, which starts at `starts[axis][i]`, or else at 0.

    Part of a row becomes a row with zeros in the rest.
    """
    count, *window = windows.shape
    view = _view_for(list(starts), tuple(window), shape)
    corner = [starts.get(axis, jnp.zeros(count, jnp.int32)) for axis in range(len(shape))]

    # A window that sticks out on any axis is dropped.
    fits = jnp.ones(count, bool)
    for start, size, length in zip(corner, shape, window, strict=True):
        fits &= start <= size - length
    first_ids = view.ids([corner[axis] for axis in view.axes])
    ids = first_ids[:, None] + jnp.arange(window[view.axis], dtype=jnp.int32)[None]
    ids = jnp.where(fits[:, None], ids, view.size)

    whole_rows = list(shape)
    for axis in view.axes:
        whole_rows[axis] = window[axis]
        corner[axis] = jnp.zeros_like(corner[axis])
    if window != whole_rows:
        place = jax.vmap(jax.lax.dynamic_update_slice, (None, 0, 0))
        windows = place(jnp.zeros(whole_rows, windows.dtype), windows, corner)
    slices = jnp.moveaxis(windows, view.axis + 1, 1).reshape(ids.size, *view.row_shape)
    return from_bags(Bags(ids.reshape(ids.size, 1), slices), view)


def _view_for(indexed: Sequence[int], window: Shape, shape: Shape) -> View:
    """Returns the view whose rows hold such windows with the least waste."""
    is_whole_height = window[0] == shape[0]
    has_whole_columns = is_whole_height and window != shape
    if 1 in indexed and (has_whole_columns or 0 not in indexed):
        return View(shape, axis=1)

    depth = 0
    while depth in indexed and window[depth] == 1:
        depth += 1
    return View.along(shape, range(depth)) or View(shape)
