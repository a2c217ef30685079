"""The step of a rule that rests: one whose state a zero gradient leaves as it is, as Adagrad's.

Its direction is the gradient times a function of the state. So a sparse gradient needs only its own
rows of the state, and gives a sparse direction. That is exactly the dense result.
"""

import math

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import root
from optaxx._precision.storage.formats import Stored, main_array
from optaxx._precision.storage.rounding_noise import RowIds
from optaxx._rules.elementwise import LeafStep, on_every_entry
from optaxx._tables import map_rows
from optaxx._tables.arithmetic import in_order, scaled_by_row, squares_by_row
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, ids_of, rows_of, view_of
from optaxx._tables.sharded_rows import Rows
from optaxx._trees import stacked_tables


def on_listed_rows(
    step: LeafStep, name: str, gradient: IndexedSlices, tables: list[Stored]
) -> tuple[Leaf, list[Stored]]:
    """Returns the direction of a sparse gradient, and the new slots."""
    home = main_array(tables[0])
    is_row_wise = home.ndim < gradient.ndim
    depth = min(x.ndim for x in jax.tree.leaves(tables))  # In int8, that of the scales.
    if is_row_wise:
        stacked_tables.require_rows_of_state(name, gradient, depth, stacked_tables.ROW_WISE)
    if is_row_wise or view_of(gradient).depth > depth:
        gradient = stacked_tables.as_rows_of_state(
            name, gradient, depth, stacked_tables.COARSE_SCALES
        )

    if view_of(gradient).axis >= depth:  # A column reaches the one number of every row.
        return on_every_entry(step, gradient, tables)
    if is_row_wise and meshes.mesh_of(home, ids_of(gradient)).empty:
        return _by_factors(step, in_order(gradient), tables)

    def on_block(block: map_rows.Block, tables: list[Stored]) -> tuple[jax.Array, list[Stored]]:
        return _on_rows(step, block.rows, block.values, block.values, tables)

    return map_rows.visit(on_block, gradient, home, tables)


def _by_factors(
    step: LeafStep, merged: IndexedSlices, tables: list[Stored]
) -> tuple[Leaf, list[Stored]]:
    """Each row's direction is its gradient times one number, so no row need be stored."""
    rms = root(squares_by_row(merged) / math.prod(view_of(merged).row_shape))
    factors, tables = _on_rows(step, rows_of(merged), rms, jnp.ones_like(rms), tables)
    return scaled_by_row(merged, factors), tables


def _on_rows(
    step: LeafStep, rows: Rows, for_slots: jax.Array, for_formula: jax.Array, tables: list[Stored]
) -> tuple[jax.Array, list[Stored]]:
    """Advances some rows by one gradient, and returns the direction of another, and the tables."""
    old = jax.tree.map(rows.take, tables)
    step = step._replace(rows=RowIds.of(rows, main_array(tables[0]).shape))
    new = [step.advance(k, slot, for_slots) for k, slot in enumerate(old)]
    return step.direction(for_formula, old, new), jax.tree.map(rows.put, tables, new)
