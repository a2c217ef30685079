"""Any element-wise chain, run on the touched rows only."""

from __future__ import annotations

import jax
import optax

from optaxx._arguments import check_boolean
from optaxx._dtypes import widen
from optaxx._precision.storage import formats
from optaxx._sparse.lazy.block_step import Arrays, BlockStep
from optaxx._state.checks import forgotten_calls
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import LazyState
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables import map_rows
from optaxx._tables.arithmetic import coalesced, map_values, without_ids
from optaxx._tables.indexed_slices import IndexedSlices, is_sparse, view_of
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree


def lazy(
    inner: optax.GradientTransformation, *, skip_zero_rows: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Updates only the rows that a sparse gradient lists. This changes the algorithm.

    For each `IndexedSlices` it merges duplicates, gathers those rows of the weights and of
    their state, runs `inner` on the dense blocks, and writes the state back. The state may
    have the table's shape, or one number a row. Dense leaves go through `inner` as usual.
    Stock optax's state is float32 or wider here, whatever the weights are.

    Any other row keeps its weights and state bit for bit. Neither momentum nor decay moves it, then
    or later. By default a listed row takes a step even if its gradient is zero.
    Step counts are shared by all rows, and advance on every step.

    A per-tensor rule sees the touched rows as the whole tensor. Clipping is unaffected,
    but a trust ratio compares the norms of those rows, not of the table. Likewise a mask
    function sees the blocks' shapes. The rows of a stack of tables come as one block, which has
    no axis for the tables.

    In a block, each repeated id leaves a row of zeros. Sums and norms ignore those. A minimum or a
    median over rows would not, and cannot be detected. With `eps_placement="before_correction"`,
    `lazy(adam(...))` is `torch.optim.SparseAdam`.

    Args:
        inner: An element-wise chain, ours or stock optax.
        skip_zero_rows: Treat a listed row as idle if its whole gradient is zero. Then an id that
            is only padding, and is masked out after the lookup, does not step a real row.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `update`, if no gradient is sparse, or if `inner` has state that cannot be
            sliced by row, such as Adafactor's factors, takes a mean over rows, or mixes or shifts
            them. In `init`, if it acts on every row once in a while, as `lookahead`,
            `optax.MultiSteps` and `prune` do.

    Examples:
        >>> tx, table = lazy(optax.adam(0.5)), jnp.zeros((3, 1))
        >>> g = IndexedSlices([2], [[4.0]], table.shape)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> print(optax.apply_updates(table, updates).ravel().round(3))
        [ 0.   0.  -0.5]
    """
    checked = as_inner("inner", inner)
    skip_zero_rows = check_boolean("skip_zero_rows", skip_zero_rows)

    def init(params: Tree) -> LazyState:
        return check_order(LazyState(formats.init_wide(checked.init, params)))

    def update(
        updates: Tree, state: LazyState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LazyState]:
        grads = Leaves(updates, params)
        forgotten_calls.require_sparse(updates)
        tables = {}
        for name, g in zip(grads.names, grads, strict=True):
            if is_sparse(g):
                tables[name] = _without_zero_rows(coalesced(g)) if skip_zero_rows else g
        step = BlockStep(checked, grads, tables, state, extra)

        # A table that is split by row takes its step in rounds, further down. The first call
        # steps all the other leaves, with a block of padding in that table's place.
        split_tables = {}
        blocks = {}
        as_slices = {}
        for table, g in tables.items():
            largest = step.largest_array_of(table)
            if step.keeps_rows_apart and largest is not None and map_rows.is_split(g, largest):
                split_tables[table] = g, largest
                blocks[table], as_slices[table] = map_rows.at_once(map_rows.no_rows(g), None)
            else:
                blocks[table], as_slices[table] = map_rows.at_once(g, largest)

        out, arrays = step(blocks, written={})
        moves = {}
        for name, x in zip(out.names, out.arrays(), strict=True):
            moves[name] = as_slices[name](x) if name in tables else map_values(widen, x)

        if split_tables:
            slices, written = _in_rounds(step, blocks, split_tables)
            moves.update(zip(split_tables, slices, strict=True))
            arrays.update(written)

        new_state = LazyState(step.as_state(arrays))
        return out.replace(moves.values()), Skip.of(state).handled(new_state, "inner_state")

    return transformation(init, update, "lazy")


def _in_rounds(
    step: BlockStep,
    blocks: dict[str, map_rows.Block],
    split_tables: dict[str, tuple[IndexedSlices, jax.Array]],
) -> tuple[list[IndexedSlices], Arrays]:
    """Returns the updates of the tables that are split by row, and the new arrays of their state.

    Each round starts from the old counts, and keeps only these tables' new rows.
    """

    def on_round(arrived: list[map_rows.Block], written: Arrays) -> tuple[list[jax.Array], Arrays]:
        out, arrays = step(blocks | dict(zip(split_tables, arrived, strict=True)), written)
        moves = dict(zip(out.names, out.arrays(), strict=True))
        return [moves[table] for table in split_tables], {path: arrays[path] for path in written}

    old = {}
    for table in split_tables:
        old |= step.state_of(table)
    return map_rows.in_rounds(on_round, list(split_tables.values()), old)


def _without_zero_rows(g: IndexedSlices) -> IndexedSlices:
    values = g.values
    within_a_row = [axis for axis in range(values.ndim) if axis != view_of(g).axis]
    return without_ids(g, ~values.any(within_a_row))
