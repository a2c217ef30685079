"""Which rows a gather reads, or a scatter writes, and the cheapest way to read them."""

import collections
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from optaxx._backends import meshes
from optaxx._dtypes import is_float, shape_of
from optaxx._gradients.interpreter import Node
from optaxx._tables import bag_sums, gather_scatter
from optaxx._tables.views import View
from optaxx._types import Shape


class Indexing(NamedTuple):
    """The dimension numbers of a gather or a scatter, in words that suit both.

    Attributes:
        shape: That of the table.
        window: The shape of the part of the table that starts at each index.
        indexed: The table's axis for each entry along the last axis of the indices.
        mapped: For each axis of the table that `vmap` runs over, that axis of the indices.
        window_axes: The axes of the rows read or written that run within a window.
        clamps: Whether an index that is out of range is moved into it.
    """

    shape: Shape
    window: Shape
    indexed: tuple[int, ...]
    mapped: dict[int, int]
    window_axes: tuple[int, ...]
    clamps: bool

    @staticmethod
    def of_gather(eqn: JaxprEqn) -> "Indexing":
        dims = eqn.params["dimension_numbers"]
        return Indexing(
            shape=shape_of(eqn.invars[0].aval),
            window=tuple(eqn.params["slice_sizes"]),
            indexed=tuple(dims.start_index_map),
            mapped=dict(
                zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
            ),
            window_axes=tuple(dims.offset_dims),
            clamps=eqn.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP,
        )

    @staticmethod
    def of_scatter(eqn: JaxprEqn) -> "Indexing":
        dims = eqn.params["dimension_numbers"]
        shape = shape_of(eqn.invars[0].aval)
        collapsed = {*dims.inserted_window_dims, *dims.operand_batching_dims}
        lengths = iter(shape_of(eqn.invars[2].aval)[axis] for axis in dims.update_window_dims)
        return Indexing(
            shape=shape,
            window=tuple(1 if axis in collapsed else next(lengths) for axis in range(len(shape))),
            indexed=tuple(dims.scatter_dims_to_operand_dims),
            mapped=dict(
                zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
            ),
            window_axes=tuple(dims.update_window_dims),
            clamps=eqn.params["mode"] == jax.lax.GatherScatterMode.CLIP,
        )

    def starts(self, indices: jax.Array) -> dict[int, jax.Array]:
        """Returns where each window starts, on the axes of the table that are indexed or mapped.

        They are int32, and a window that sticks out starts one past the last place that fits.
        """
        starts = {}
        for place, axis in enumerate(self.indexed):
            starts[axis] = valid_start(
                indices[..., place], self.shape[axis] - self.window[axis], clamps=self.clamps
            )
        for axis, own_axis in self.mapped.items():
            starts[axis] = jax.lax.broadcasted_iota(jnp.int32, indices.shape[:-1], own_axis)
        return starts

    def view(self, batch_axes: int) -> View | None:
        """Returns the view in which each window is one whole row, as in `table[ids]`, or `None`."""
        depth = len(self.shape) - len(self.window_axes)
        view = View.along(self.shape, range(depth))
        if view is None or sorted((*self.indexed, *self.mapped)) != list(view.axes):
            return None
        last_axes = range(batch_axes, batch_axes + len(view.row_shape))
        rows_come_last = self.window_axes == tuple(last_axes)
        is_a_row = self.window == (1,) * depth + view.row_shape
        return view if rows_come_last and is_a_row else None

    def ids(self, indices: jax.Array, view: View) -> jax.Array:
        """Returns the valid id of each row."""
        starts = self.starts(indices)
        if view.depth == 1:
            return starts[0]
        return view.ids([starts[axis] for axis in view.axes])


def valid_start(start: jax.Array, last: int, *, clamps: bool) -> jax.Array:
    """Returns int32 starts. One outside `[0, last]` is clamped, or else becomes `last + 1`."""
    if clamps:
        return start.clip(0, min(last, jnp.iinfo(start.dtype).max)).astype(jnp.int32)
    return gather_scatter.valid_ids(start, last + 1)


def look_up(gather: JaxprEqn, table: Node, starts: Node) -> jax.Array:
    """Replays a lookup in the form that reads no more of the table than its rows."""
    params = gather.params
    indices = jnp.asarray(starts.value)
    indexing = Indexing.of_gather(gather)
    view = indexing.view(indices.ndim - 1)
    fill = params["fill_value"]
    survives_a_cast = not fill or np.isnan(fill)

    def plainly(table: Node) -> jax.Array:
        if survives_a_cast and _is_a_cast(table):
            return plainly(table.operands[0]).astype(table.value.dtype)
        return gather.primitive.bind(table.value, indices, **params)

    def by_row(table: Node, ids: jax.Array, depth: int) -> jax.Array:
        table, ids, depth = _in_whole_stack(table, ids, depth)
        if survives_a_cast and _is_a_cast(table):
            return by_row(table.operands[0], ids, depth).astype(table.value.dtype)
        flat = gather_scatter.flattened(jnp.asarray(table.value), depth)
        return gather_scatter.gather_rows(
            flat, ids[..., None], mode=params["mode"], fill_value=fill
        )

    array = jnp.asarray(table.value)
    if view is None or len(view.row_shape) != 1 or meshes.axes_of(array) or meshes.axes_of(indices):
        return plainly(table)
    if not gather_scatter.can_flatten(array, view.depth):
        return plainly(table)
    if view.depth == 1 and not indexing.mapped and _stack_of(_before_casts(table)) is None:
        rows = by_row(table, indices[..., 0], 1)  # The gather itself deals with a bad id.
    else:
        rows = by_row(table, indexing.ids(indices, view), view.depth)

    # `checkify` knows only JAX's own gather. So it is shown one of no columns, which XLA removes.
    no_columns = jnp.zeros((*table.shape[:-1], 0), rows.dtype)
    nothing = jax.lax.gather(
        no_columns, indices, params["dimension_numbers"], (*indexing.window[:-1], 0), mode="clip"
    )
    return jnp.concatenate([rows, nothing], -1)


def pool(eqn: JaxprEqn, table: Node, ids: Node, *others: Node) -> jax.Array:
    """Replays one of the kernels of `embedding_bag`, on the whole stack if its table is in one."""
    table, flat_ids, depth = _in_whole_stack(table, ids.value, 1)
    flat = gather_scatter.flattened(table.value, depth)
    (result,) = eqn.primitive.bind(flat, flat_ids, *(x.value for x in others), **eqn.params)
    return result


def _in_whole_stack(table: Node, ids: jax.Array, depth: int) -> tuple[Node, jax.Array, int]:
    """Returns where some valid ids are in the stack that their table was taken from.

    For a native kernel, XLA would have to copy that table out of the stack.
    """
    place = _stack_of(table)
    if place is None or not meshes.mesh_of(table.value).empty:
        return table, ids, depth
    stack, number = place
    whole = View.along(stack.shape, range(depth + 1))
    if whole is None:
        return table, ids, depth
    size = View(table.shape, 0, depth).size
    return _in_whole_stack(stack, jnp.where(ids < size, number * size + ids, whole.size), depth + 1)


def _stack_of(table: Node) -> tuple[Node, jax.Array] | None:
    """Returns the stack and the number, if the node is `stack[number]`, in a scan or not."""
    if table.in_stack is not None:
        return table.in_stack
    part = table.operands[0] if table.primitive == "squeeze" else None
    if part is None or part.eqn is None or part.primitive not in ("slice", "dynamic_slice"):
        return None
    stack, *starts = part.operands
    if part.shape != (1, *table.shape) or stack.shape[1:] != table.shape:
        return None
    start = starts[0].value if starts else part.eqn.params["start_indices"][0]
    return stack, valid_start(jnp.asarray(start), stack.shape[0] - 1, clamps=True)


def _before_casts(node: Node) -> Node:
    return _before_casts(node.operands[0]) if _is_a_cast(node) else node


def _is_a_cast(node: Node) -> bool:
    if node.primitive != "convert_element_type":
        return False
    return is_float(node.value) and is_float(node.operands[0].value)


WRITES_ROWS = "scatter-add", "dynamic_update_slice", bag_sums.add.name
"""The primitives that a lookup's gradient starts from."""


class TableShapes:
    """The shapes of some tables, and of the parts of them that a program looks rows up in.

    Such a part is some tables of a stack, or the stack as a flat table. An array that has one of
    these shapes by chance does no harm, but takes longer to trace.
    """

    def __init__(self, tables: Collection[Shape], program: Jaxpr) -> None:
        self._tables = set(tables)
        self._parts = set()
        for written in set(_shapes_written(program)):
            if any(_may_be_a_part(written, table) for table in self._tables):
                self._parts.add(written)

    def __contains__(self, shape: Shape) -> bool:
        is_a_stack_of_parts = any(shape[-len(part) :] == part for part in self._parts)
        return shape in self._tables or is_a_stack_of_parts


def _shapes_written(program: Jaxpr) -> Iterator[Shape]:
    for eqn in program.eqns:
        if eqn.primitive.name in WRITES_ROWS:
            yield shape_of(eqn.outvars[0].aval)
    for inner in subjaxprs(program):
        yield from _shapes_written(inner)


def _may_be_a_part(shape: Shape, table: Shape) -> bool:
    if shape == table or not shape:
        return False
    has_fewer_axes = collections.Counter(shape) <= collections.Counter(table)
    is_some_tables = len(shape) > 2 and len(table) > 2 and shape[-2:] == table[-2:]
    return has_fewer_axes or is_some_tables or math.prod(shape) == math.prod(table)
