"""Giving rows of a table to new ids."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._backends import meshes
from optaxx._dtypes import is_float, shape_of
from optaxx._precision.storage import formats
from optaxx._sparse.deferred import backlog
from optaxx._state import base, classes, search
from optaxx._state.base import check_state
from optaxx._state.description import describe
from optaxx._state.wrapping import Inner, Optimizer, as_inner
from optaxx._tables import gather_scatter, map_rows, unique_ids, views
from optaxx._tables.bags import Bags
from optaxx._tables.indexed_slices import IndexedSlices, from_bags, ids_of, only_ids, view_of
from optaxx._tables.views import Index, View
from optaxx._trees import flax_boxes, paths
from optaxx._trees.leaves import Leaves, require_state_shape
from optaxx._types import Tree

Params = TypeVar("Params")
State = TypeVar("State")
_Arrays = dict[int, jax.Array]  # Some of a state's arrays, by their place among all.


def reset_rows(
    tx: Optimizer,
    params: Params,
    opt_state: State,
    indices: Mapping[str, Index],
    values: Mapping[str, ArrayLike],
) -> tuple[Params, State]:
    """Gives some rows new weights, and makes the optimizer forget their past.

    Use it when an id is evicted and its row goes to another. Each row goes on as one that has these
    weights now and was never looked up: its moments, master copy and average are as `tx.init` gives
    them, no deferred step is owed to it, and none of its weights is pruned. Other rows are
    unchanged, and so are the step counts, which all rows share.

    Call it under `jit`, with the parameters and the state donated. It then reads and writes only
    these rows. Elsewhere it copies the tables.

    Args:
        tx: The whole optimizer.
        params: The parameters.
        opt_state: The state of `tx`.
        indices: The rows, by the path of their table, in any shape. An id that is negative or too
            large is padding. Of a repeated id, the last counts. The rows of a stack of tables are
            `(tables, ids, ...)`, with the three dots.
        values: By the same paths, a row of weights for each id, or one number for all. They are
            cast to the table's dtype.

    Returns:
        The parameters and the state. Keep both or neither.

    Raises:
        ValueError: If a path is unknown, a shape does not fit, a stack's rows lack the dots,
            `opt_state` is not the state of `tx`, or some of it mixes a table's rows.

    Examples:
        >>> tx, w = optaxx.lazy(optax.adam(0.1)), {"items": jnp.ones((3, 1))}
        >>> w, state = reset_rows(tx, w, tx.init(w), {"items": [2, -1]}, {"items": [[5.0], [6.0]]})
        >>> print(w["items"].ravel())
        [1. 1. 5.]
    """
    check_state(opt_state)
    checked = as_inner("tx", tx)
    weights = paths.named(params)
    _check_paths(indices, values, weights)
    state = flax_boxes.unbox(opt_state)
    new_rows = {}
    for name in indices:
        has_the_dots = views.is_stack_index(indices[name])
        if not has_the_dots and _has_state_for_each_row_of_a_stack(name, weights[name], state):
            raise _without_the_dots(name)
        new_rows[name] = _new_rows(name, weights[name], indices[name], values[name])
        table = jnp.asarray(weights[name])
        _, weights[name] = map_rows.visit(_put, new_rows[name], table, table)
    params = paths.updated(params, weights)

    arrays: _Arrays = dict(enumerate(jax.tree.leaves(state)))
    depths = {name: view_of(rows).depth for name, rows in new_rows.items()}
    whole_tables = []
    split_tables = []
    for name, row_axes in _row_axes(checked, params, state, depths).items():
        # The state may be split otherwise than the weights, as under `shard_state`.
        by_row = [arrays[place] for place, axis in row_axes.items() if axis == 0]
        guide = max(by_row, key=jnp.size, default=weights[name])
        depth = depths[name]
        listed = only_ids(ids_of(new_rows[name]), View(shape_of(guide)[:depth], 0, depth))
        group = split_tables if map_rows.is_split(listed, guide) else whole_tables
        group.append(_Reset(listed, guide, row_axes))

    def forget(
        resets: list[_Reset], blocks: list[map_rows.Block], old: _Arrays
    ) -> tuple[list[jax.Array], _Arrays]:
        """Copies the blocks' rows from a whole new state, of which XLA computes only those.

        An `init` of the rows alone could choose other formats or groups, which may go by size. This
        one is called in here because a loop's operands would be stored whole.
        """
        fresh = jax.tree.leaves(_as_new_rows(flax_boxes.unbox(checked.init(params)), state))
        new = {}
        for reset, block in zip(resets, blocks, strict=True):
            for place, axis in reset.row_axes.items():
                rows = block.rows.along(axis)
                new[place] = rows.put(old[place], rows.take(fresh[place]))
        return [block.values for block in blocks], new

    if whole_tables:
        blocks = [map_rows.at_once(reset.listed, None)[0] for reset in whole_tables]
        arrays |= forget(whole_tables, blocks, arrays)[1]
    if split_tables:
        old = {}
        for reset in split_tables:
            old |= {place: arrays[place] for place in reset.row_axes}
        routed = [(reset.listed, reset.guide) for reset in split_tables]
        arrays |= map_rows.in_rounds(functools.partial(forget, split_tables), routed, old)[1]
    return params, flax_boxes.rebox(list(arrays.values()), opt_state)


class _Reset(NamedTuple):
    """The rows that one table's state is to forget."""

    listed: IndexedSlices  # Only their ids matter.
    guide: jax.Array  # An array whose rows are on the same devices as those of that state.
    row_axes: dict[int, int]  # The axis of the rows in each of its arrays, by the array's place.


def _put(block: map_rows.Block, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    return block.values, block.rows.put(table, block.values)


def _as_new_rows(fresh: Tree, state: Tree) -> Tree:
    """Returns the state from `init`, changed where that is not right for a row that joins later."""
    counts = iter(found.state.rate_state.count for found in search.find(state, classes.DEFERRED))

    def current(x: backlog.State) -> backlog.State:
        count = next(counts)
        return x._replace(since=jax.tree.map(lambda since: since + count, x.since))

    def unpruned(x: classes.PruneState) -> classes.PruneState:
        return x._replace(pruned=jax.tree.map(jnp.zeros_like, x.pruned))

    fresh = search.rewrite(fresh, classes.DEFERRED, current)
    return search.rewrite(fresh, classes.PruneState, unpruned)


def _row_axes(
    tx: Inner, params: Tree, state: Tree, tables: Mapping[str, int]
) -> dict[str, dict[int, int]]:
    """Returns `_Reset.row_axes` for each of the tables that has any state.

    With each table's path comes the number of axes that name its rows.
    """
    given = paths.named(state)
    due = paths.named(jax.eval_shape(lambda: tx.init(params)))
    odd = sorted(given.keys() ^ due.keys())
    if odd:
        raise ValueError(f"opt_state is not the state of tx: only one has {paths.preview(odd)}.")
    for field in search.fields(state):
        if isinstance(field.tree, classes.Quantized):
            for stored in formats.leaves_of(field.tree):
                formats.require_scales(field.name, stored)
    for name, array in given.items():
        require_state_shape(name, shape_of(array), due[name].shape, "parameters")

    weights = Leaves(params)
    names = {weights.names.index(name): name for name in tables}
    found = {}
    for place, part in enumerate(describe(state, tx.init, weights, only=names)):
        if part.weight is not None and part.weight not in names:
            continue
        row_axes = part.along(0)
        if part.axes is None or len(row_axes) > 1:
            raise ValueError(f"The state {part.name!r} mixes rows, so it cannot forget just some.")
        if part.weight is None:
            continue
        depth = tables[names[part.weight]]
        is_shared = not any(map(part.along, range(depth)))
        if depth > 1 and not is_shared and part.leading_axes() < depth:
            raise ValueError(
                f"The state {part.name!r} has shape {part.shape}, so several rows of the stack "
                "share its numbers. Name the stack in the optimizer's stacked=, or if those are "
                "int8 scales, give it bfloat16 state."
            )
        if not is_shared:
            found.setdefault(names[part.weight], {})[place] = row_axes[0]
    return found


def _check_paths(
    indices: Mapping[str, object], values: Mapping[str, object], weights: Mapping[str, jax.Array]
) -> None:
    for argument, given in (("indices", indices), ("values", values)):
        if not isinstance(given, Mapping):
            raise TypeError(
                f"{argument} must map tables' paths to arrays, got {type(given).__name__}."
            )
    tables = [name for name, w in weights.items() if is_float(w) and shape_of(w)]
    unknown = [name for name in indices if name not in tables]
    if unknown:
        raise ValueError(
            f"indices names {paths.preview(unknown)}, but the tables are {paths.preview(tables)}."
        )
    odd = sorted(indices.keys() ^ values.keys())
    if odd:
        raise ValueError(f"Only one of indices and values names {paths.preview(odd)}.")


def _without_the_dots(name: str) -> ValueError:
    return ValueError(
        f"indices[{name!r}] would reset whole tables of a stack. Name its rows as "
        f"{views.STACK_FORM}. To reset all that the first axis names, write (ids, ...)."
    )


def _has_state_for_each_row_of_a_stack(name: str, weight: jax.Array, state: Tree) -> bool:
    """Whether an optimizer's `stacked` has named this weight."""
    for field in search.fields(state):
        if base.is_ours(field.state) and not isinstance(field.tree, classes.Quantized):
            array = paths.named(field.tree).get(name)
            if weight.ndim > 2 and shape_of(array) == weight.shape[:2]:
                return True
    return False


def _new_rows(name: str, table: jax.Array, given: Index, values: ArrayLike) -> IndexedSlices:
    """Returns the new weights, with no id repeated."""
    may_be_two_indices = isinstance(given, tuple) or (
        isinstance(given, list) and any(map(np.ndim, given))
    )
    if table.ndim > 2 and may_be_two_indices and not views.is_stack_index(given):
        raise _without_the_dots(name)
    view, indices = views.named_rows(name, given, table.shape)
    ids = view.valid_ids(tuple(indices) if view.depth > 1 else indices[0], f"indices[{name!r}]")
    size = view.size
    values = jnp.asarray(values, table.dtype)
    shape = (*ids.shape, *view.row_shape)
    if values.shape not in (shape, ()) and (ids.size or values.size):
        raise ValueError(
            f"values[{name!r}] must have shape {shape}, for ids of shape {ids.shape} and a table "
            f"of shape {table.shape}, got {values.shape}."
        )
    if not ids.size:
        return map_rows.no_rows(only_ids(ids, view, table.dtype))
    ids = meshes.replicate(ids)
    values = jnp.broadcast_to(meshes.replicate(values), shape)
    copy_axes = tuple((meshes.varying(ids) | meshes.varying(values)) - meshes.varying(table))
    if copy_axes:  # Each copy of the table takes every device's rows, so the copies stay equal.
        ids = meshes.all_gather(ids, copy_axes)
        values = meshes.all_gather(values, copy_axes)
    ids = ids.ravel()
    values = values.reshape(ids.size, *view.row_shape)

    position = jnp.arange(len(ids))
    _, group = unique_ids.by_sorting(ids, size)
    last_position = gather_scatter.take(jax.ops.segment_max(position, group, len(ids)), group)
    ids = jnp.where(position == last_position, ids, size)
    return from_bags(Bags(ids[:, None], values), view)
