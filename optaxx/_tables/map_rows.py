"""Calling a function on the rows that a sparse leaf lists, on the devices that hold them.

This is how a rule or a wrapper takes a sparse step without knowing about meshes. On one device the
function is called once, on the distinct ids. If the table is split by row, it is called on each
round of `routing`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import is_float, wide_dtype, widen
from optaxx._tables import gather_scatter, routing
from optaxx._tables.arithmetic import from_answers, in_order, to_send, with_values
from optaxx._tables.indexed_slices import IndexedSlices, ids_of, only_ids, rows_of, view_of
from optaxx._tables.sharded_rows import Rows, Split
from optaxx._types import T


class Block(NamedTuple):
    """Some rows, and the sum of the slices of each, widened. Padding has zeros."""

    rows: Rows
    values: jax.Array


Reply = Callable[[jax.Array], IndexedSlices]
"""From new values for the rows of a block to the slices that hold them."""


def visit(
    fn: Callable[[Block, T], tuple[jax.Array, T]],
    x: IndexedSlices,
    table: jax.Array,
    carry: T,
) -> tuple[IndexedSlices, T]:
    """Calls `fn(block, carry)` on every row that `x` lists, once, for new values and a new carry.

    If `table` is split by row, that may take several blocks, so no row may depend on another.
    """
    if not is_split(x, table):
        block, reply = at_once(x, None)
        values, carry = fn(block, carry)
        return reply(values), carry

    def on_one(blocks: list[Block], carry: T) -> tuple[list[jax.Array], T]:
        values, carry = fn(blocks[0], carry)
        return [values], carry

    (out,), carry = in_rounds(on_one, [(x, table)], carry)
    return out, carry


def no_rows(x: IndexedSlices) -> IndexedSlices:
    """Returns slices of the same table, with one id, which is padding."""
    return only_ids(jnp.array([-1]), view_of(x), x.dtype)


def is_split(x: IndexedSlices, table: jax.Array) -> bool:
    """Whether slices have to be brought to the owners of this table's rows."""
    return _split(x, table) is not None


def at_once(x: IndexedSlices, table: jax.Array | None) -> tuple[Block, Reply]:
    """Returns all the rows in one block. Each owner of a part of `table` has room for them all.

    With automatic axes that is left to the compiler: there may be fewer owners than runs.
    """
    split = None if table is None else _split(x, table)
    if table is None or split is None or not split.axes:
        merged = in_order(x)
        block = Block(rows_of(merged), merged.values)
        return block, lambda values: with_values(merged, widen(values))
    route, answers = _route(x, table, split, at_once=True)
    only = route.deliver(meshes.full_like(route.waiting, 0))

    def reply(values: jax.Array) -> IndexedSlices:
        return from_answers(only.answer(answers, jnp.moveaxis(values, view_of(x).axis, 0)), x)

    return _block(only, x, split), reply


def in_rounds(
    fn: Callable[[list[Block], T], tuple[Sequence[jax.Array], T]],
    tables: Sequence[tuple[IndexedSlices, jax.Array]],
    carry: T,
) -> tuple[list[IndexedSlices], T]:
    """Like `visit`, for several tables together, of all of which `is_split` holds."""
    routes = []
    blanks = []
    splits = []
    for x, table in tables:
        split = _split(x, table)
        assert split is not None
        route, blank = _route(x, table, split, at_once=False)
        routes.append(route)
        blanks.append(blank)
        splits.append(split)
    all_slices = [x for x, _ in tables]

    def on_round(rounds: list[routing.Round], carry: T) -> tuple[list[jax.Array], T]:
        results, carry = fn(list(map(_block, rounds, all_slices, splits)), carry)
        pairs = zip(results, all_slices, strict=True)
        return [jnp.moveaxis(values, view_of(x).axis, 0) for values, x in pairs], carry

    answers, carry = routing.run(on_round, routes, blanks, carry)
    return list(map(from_answers, answers, all_slices)), carry


def _split(x: IndexedSlices, table: jax.Array) -> Split | None:
    """`table` has the axes of `x` or the first of them, or else one number a row."""
    view = view_of(x)
    if not ids_of(x).size or not gather_scatter.can_flatten(table, view.depth):
        return None
    table = gather_scatter.flattened(table, view.depth)
    has_first_axes = table.ndim > view.axis and table.shape == view.flat_shape[: table.ndim]
    return Split.of(table, view.axis if has_first_axes else table.shape.index(view.size))


def _route(
    x: IndexedSlices, table: jax.Array, split: Split, *, at_once: bool
) -> tuple[routing.Route, routing.Answers]:
    view = view_of(x)
    dtype = wide_dtype(x)
    if split.axes:
        ids, slices = to_send(x, split.axes, split.mesh)
        if table.shape == x.shape:
            spec = meshes.spec_of(table)
            spec = [spec[axis] for axis in (view.axis, *view.other_axes)]
            slices = meshes.reshard(slices, spec, split.mesh)
        route = routing.AllToAll(ids, slices, view.size, split, at_once=at_once)
    else:
        ids, slices = to_send(in_order(x), (), split.mesh)
        route = routing.Broadcast(ids, slices, view.size, split)
    dtype = jnp.promote_types(dtype, wide_dtype(table)) if is_float(table) else dtype
    return route, routing.blank(route, slices, dtype, view.size)


def _block(received: routing.Round, x: IndexedSlices, split: Split) -> Block:
    view = view_of(x)
    rows = Rows(received.ids, view.axis, split, view.depth)
    return Block(rows, jnp.moveaxis(received.values, 0, view.axis))
