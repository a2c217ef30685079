"""One update of the transformation inside `lazy`, on blocks of the tables' rows.

Take a table of 1,000 x 8 under Adam, and a batch with three distinct ids:

    gradient  IndexedSlices  ->  3 x 8  \\
    weights   1,000 x 8      ->  3 x 8   |  inner.update  ->  an update of 3 x 8, and
    mu, nu    1,000 x 8      ->  3 x 8  /                     rows to write back into mu and nu

Dense leaves, and state that has no rows, such as a count, go in and come out whole. Tables go by
their dotted path, and the arrays of the state by their path within it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from optaxx._dtypes import is_half, same_kind, shape_of, widen
from optaxx._precision.storage.rounding_noise import CountAndRows, RowIds, seeds_rounding
from optaxx._sparse.lazy import across_rows, table_state
from optaxx._state import base, search
from optaxx._state.checks import forgotten_calls
from optaxx._state.classes import CompactState, LazyState
from optaxx._state.hints import weight_rows
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import Inner
from optaxx._tables import map_rows
from optaxx._tables.arithmetic import map_values
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, is_sparse, view_of
from optaxx._tables.views import View
from optaxx._trees import paths, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree

Arrays = dict[paths.Path, jax.Array]
"""Some arrays of the inner state."""


class BlockStep:
    """One update of the inner transformation, on whichever rows of the tables it is given.

    Attributes:
        old: The inner state before the step.
        keeps_rows_apart: Whether each row's step depends on that row alone.
    """

    def __init__(
        self,
        inner: Inner,
        grads: Leaves,
        tables: dict[str, IndexedSlices],
        state: LazyState,
        extra: dict[str, object],
    ) -> None:
        self._inner = inner
        self._grads = grads
        self._tables = tables
        self._extra = extra
        self._skip = Skip.of(state)
        self._weights = {}
        if grads.params is not None:
            self._weights = dict(zip(grads.names, grads.weights("lazy"), strict=True))

        # Our rules widen for themselves, and take half-precision norms faster.
        all_ours = all(search.within(state.inner_state, base.is_ours))
        self._gradients = {}
        for name, g in zip(grads.names, grads, strict=True):
            self._gradients[name] = g if all_ours or is_sparse(g) else widen(g)

        arrays, self._structure = jax.tree.flatten(state.inner_state)
        parts, self._rows_in = table_state.examine(inner, state.inner_state, grads, tables)
        self.old: Arrays = {part.path: x for part, x in zip(parts, arrays, strict=True)}
        self._seeds = [part for part in parts if seeds_rounding(part.field, grads.params)]
        self.keeps_rows_apart = self._examine_rows()

    def state_of(self, table: str) -> Arrays:
        """Returns the arrays that have a table's rows."""
        return {path: self.old[path] for path, at in self._rows_in.items() if at.table == table}

    def largest_array_of(self, table: str) -> jax.Array | None:
        """Returns an array whose rows are on the devices that hold those of a table's state."""
        return max(self.state_of(table).values(), key=jnp.size, default=self._weights.get(table))

    def as_state(self, arrays: Mapping[paths.Path, Tree]) -> Tree:
        """Returns the inner state, with these arrays in place of the old."""
        return self._structure.unflatten(arrays.get(path, x) for path, x in self.old.items())

    def __call__(self, blocks: dict[str, map_rows.Block], written: Arrays) -> tuple[Leaves, Arrays]:
        """Returns the updates and the new state.

        Args:
            blocks: The rows to step, and their gradients, for every table.
            written: The arrays into which earlier rounds have written their rows.
        """
        old = self.old | written
        rows = {path: blocks[at.table].rows.along(at.axis) for path, at in self._rows_in.items()}

        gradients = {table: block.values for table, block in blocks.items()}
        weights = {}
        for table in blocks if self._weights else ():
            weights[table] = weight_rows(self._weights[table], blocks[table].rows)
        state_blocks = {path: own.take(old[path]) for path, own in rows.items()}
        state = self.as_state(state_blocks | self._counts_with_ids(blocks))
        with self._skip.told_to(state) as undo:
            updates, new_state = self._run(gradients, weights, state)

        new = {}
        for path, array in zip(old, self._structure.flatten_up_to(undo(new_state)), strict=True):
            array = CountAndRows.of(array).count
            if path in rows:
                _require_same_kind(old[path], array)
                array = rows[path].put(old[path], array)
            new[path] = array.astype(old[path].dtype) if is_half(old[path]) else array
        return Leaves(updates), new

    def _run(
        self, gradients: dict[str, jax.Array], weights: dict[str, jax.Array], state: Tree
    ) -> tuple[Tree, Tree]:
        """Calls the inner `update`, with these blocks in place of the tables."""
        grads = self._grads.replace((self._gradients | gradients).values())
        params = self._grads.params
        if params is not None:
            params = self._grads.replace((self._weights | weights).values(), params)
        stacks = [table for table, g in self._tables.items() if view_of(g).depth > 1]
        with stacked_layers.without_layers(stacks), forgotten_calls.dense_on_purpose():
            return self._inner.update(grads, state, params, **self._extra)

    def _examine_rows(self) -> bool:
        def block(array: Leaf, table: str, axis: int) -> across_rows.Block:
            flat_shape = View(array.shape, 0, view_of(self._tables[table]).depth).flat_shape
            return across_rows.Block(jax.ShapeDtypeStruct(flat_shape, array.dtype), axis)

        gradients = {}
        weights = {}
        for table, g in self._tables.items():
            gradients[table] = block(map_values(widen, g), table, view_of(g).axis)
            if table in self._weights:
                weights[table] = block(self._weights[table], table, view_of(g).axis)
        state = {path: block(self.old[path], *at) for path, at in self._rows_in.items()}

        def updates_of(
            gradients: dict[str, jax.Array], others: tuple[dict[str, jax.Array], Arrays]
        ) -> Tree:
            weights, state = others
            return self._run(gradients, weights, self.as_state(state))[0]

        shapes = map(shape_of, [*self._grads, *self.old.values()])
        return across_rows.keeps_rows_apart(updates_of, gradients, (weights, state), shapes)

    def _counts_with_ids(self, blocks: Mapping[str, map_rows.Block]) -> dict[paths.Path, Tree]:
        """Returns each count that seeds some rounding, with the rows' ids. See `rounding_noise`."""
        by_table = {
            table: RowIds.of(blocks[table].rows, g.shape) for table, g in self._tables.items()
        }
        counts = {}
        for count in self._seeds:
            ids = by_table
            if isinstance(count.field.state, CompactState):
                ids = self._by_array(by_table, within=count.path[:-1])
            counts[count.path] = CountAndRows(self.old[count.path], ids).as_field()
        return counts

    def _by_array(self, by_table: Mapping[str, RowIds], within: paths.Path) -> dict[str, RowIds]:
        """Returns the ids of each block in one state, by the block's path within that state."""
        ids = {}
        for path, at in self._rows_in.items():
            if path[: len(within)] == within:
                ids[paths.dotted(path[len(within) :])] = by_table[at.table]
        return ids


def _require_same_kind(old: jax.Array, new: jax.Array) -> None:
    if not same_kind(new, old):
        raise TypeError(
            f"A transformation inside lazy turns {old.dtype} state into {new.dtype}, which the "
            "other rows cannot follow. Have its init return that dtype."
        )
