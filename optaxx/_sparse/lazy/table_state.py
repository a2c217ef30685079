"""Which arrays of the state inside `lazy` belong to a table, and are to be cut into its rows."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax

from optaxx._dtypes import dtype_of, shape_of
from optaxx._precision.storage import formats
from optaxx._state import base, search
from optaxx._state.classes import AdagradState
from optaxx._state.description import Part, describe
from optaxx._state.traits import Does
from optaxx._state.wrapping import Inner
from optaxx._tables.indexed_slices import IndexedSlices, view_of
from optaxx._trees import paths, stacked_tables
from optaxx._trees.leaves import Leaves, require_state_shape
from optaxx._types import Tree


class TableRows(NamedTuple):
    """Where an array of the state has the rows of a table."""

    table: str  # The table's path.
    axis: int  # The array's axis that runs along its rows.


def examine(
    inner: Inner, state: Tree, grads: Leaves, tables: Mapping[str, IndexedSlices]
) -> tuple[list[Part], dict[paths.Path, TableRows]]:
    """Returns every array of the state, and the rows of those that belong to a table.

    It raises if some of a table's state cannot be cut into rows.
    """
    params = grads.params
    if params is None:
        params = grads.replace(jax.ShapeDtypeStruct(shape_of(g), dtype_of(g)) for g in grads)
    weights = Leaves(params)
    table_of = {weights.names.index(table): table for table in tables}
    parts = describe(state, inner.init, weights, only=table_of)
    for weight, table in table_of.items():
        own_parts = [part for part in parts if part.weight == weight and part.shape]
        _require_rows_of_state(table, tables[table], own_parts)
    needs_whole_table = search.within(state, _needs_whole_table)

    @functools.cache
    def fresh() -> dict[str, jax.Array]:
        return paths.named(jax.eval_shape(inner.init, params))

    def require_fit(part: Part) -> None:
        """A state that was made for another model is a likelier cause than an odd rule."""
        due = fresh().get(part.name, part)
        require_state_shape(part.name, part.shape, due.shape, "gradients")

    found = {}
    for place, part in enumerate(parts):
        if part.weight is None or part.weight not in table_of:
            may_hold_a_table = part.weight is None and part.axes is None
            if may_hold_a_table:
                require_fit(part)
                raise _cannot_slice(part)
            continue

        table = table_of[part.weight]
        gradient = tables[table]
        view = view_of(gradient)
        row_axes = part.along(view.axis)
        is_scales = part.is_in_int8_field and "scales" in part.path
        if view.axis and is_scales and len(part.shape) == 1:
            raise ValueError(
                f"{table!r} is looked up by column, but int8 state keeps a scale for each row. "
                "Give it bfloat16 state, with param_groups."
            )
        if part.axes is not None and not row_axes:  # All the rows share it, as a trust ratio.
            if part.shape:
                require_fit(part)
            continue
        if len(row_axes) != 1 or needs_whole_table[place] or not _is_by_row(part, gradient):
            require_fit(part)
            raise _cannot_slice(part)
        found[part.path] = TableRows(table, row_axes[0])
    return parts, found


def _require_rows_of_state(name: str, gradient: IndexedSlices, parts: list[Part]) -> None:
    """Raises if some of a stack's state has only larger rows, so that idle ones would move."""
    _, axis, depth = view_of(gradient)
    if depth == 1:  # It may still take the same rows of every table, as `stack[:, ids]` does.
        parts = [part for part in parts if isinstance(part.field.state, AdagradState)]
    if all(part.leading_axes() >= axis + depth for part in parts):
        return
    coarsest = min(parts, key=Part.leading_axes)
    advice = f"That is because {coarsest.name!r} has shape {coarsest.shape}."
    if coarsest.is_in_int8_field and "scales" in coarsest.path:
        advice = f"{stacked_tables.COARSE_SCALES} {formats.OLD_FORMAT}"
    elif isinstance(coarsest.field.state, AdagradState):
        advice = stacked_tables.ROW_WISE
    stacked_tables.require_rows_of_state(name, gradient, max(coarsest.leading_axes(), 1), advice)


def _is_by_row(part: Part, gradient: IndexedSlices) -> bool:
    """Whether an array has its table's axes or the first of them, or one number for each row."""
    row_axis = view_of(gradient).axis
    (axis,) = part.along(row_axis)
    has_first_axes = part.shape == gradient.shape[: len(part.shape)] and axis == row_axis
    may_have_fewer = base.is_ours(part.field.state) or part.is_in_int8_field
    if has_first_axes and (may_have_fewer or part.shape == gradient.shape):
        return True
    return math.prod(part.shape) == part.shape[axis]


def _cannot_slice(part: Part) -> ValueError:
    return ValueError(
        f"lazy cannot slice the state {part.name!r} of shape {part.shape} by row: it must have the "
        "table's shape, or one number a row, and no row may depend on another. Give the table an "
        "element-wise rule, with param_groups if the other leaves need this one."
    )


def _needs_whole_table(node: Tree) -> bool:
    return isinstance(node, tuple) and bool(search.traits_of(node).does & Does.NEEDS_WHOLE_TABLE)
