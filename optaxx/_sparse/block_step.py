"""One update of the transformation inside `lazy`, on blocks of the tables' rows."""

from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp

from optaxx._dtypes import is_half, same_kind, shape_of, wide_dtype, widen
from optaxx._hints.derived_weights import weight_rows
from optaxx._hints.skipped_step import Skip
from optaxx._sparse import across_rows, table_state
from optaxx._sparse.across_rows import Argument, Arrays
from optaxx._state import base, forgotten_calls, search
from optaxx._state.classes import CompactState, LazyState
from optaxx._state.contents import Holds
from optaxx._state.wrapping import Inner
from optaxx._storage.rounding_noise import CountAndRows, RowIds, seeds_rounding
from optaxx._tables import map_rows
from optaxx._tables.indexed_slices import IndexedSlices, is_sparse, view_of
from optaxx._tables.views import View
from optaxx._trees import paths, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree

_Shaped = jax.Array | jax.ShapeDtypeStruct


class BlockStep:
    """One update of the inner transformation, on whichever rows of the tables it is given.

    A table is known by its place among the gradients, and an array of the state by its place among
    the state's leaves.

    Attributes:
        old: The arrays of the inner state before the step.
        structure: That state's tree.
        homes: For each array that belongs to a table, where it has that table's rows.
        tables: The sparse gradients, by the rows that are to be stepped.
        keeps_rows_apart: Whether each row's step depends on that row alone.
    """

    def __init__(
        self,
        inner: Inner,
        grads: Leaves,
        tables: dict[int, IndexedSlices],
        state: LazyState,
        params: Tree,
        extra: dict[str, object],
    ) -> None:
        self._inner = inner
        self._grads = grads
        self._params = params
        self._extra = extra
        self._skip = Skip.of(state)
        self._weights = [] if params is None else grads.weights("lazy")

        # Our rules widen for themselves, and take half-precision norms faster.
        all_ours = all(search.within(state.inner_state, base.is_ours))
        self._values = [g if all_ours or is_sparse(g) else widen(g) for g in grads]

        self.old, self.structure = jax.tree.flatten(state.inner_state)
        self._parts, self.homes, self.tables = table_state.examine(
            inner, state.inner_state, grads, params, tables
        )
        self._seeds = {}
        for place, part in enumerate(self._parts):
            if seeds_rounding(part.field, params):
                self._seeds[place] = part
        self.keeps_rows_apart, self._divisors = self._examine_rows()

    def guide(self, table: int) -> jax.Array | None:
        """Returns an array whose rows are on the devices that hold those of a table's state."""
        arrays = [self.old[place] for place in self.places_of(table)]
        if arrays:
            return max(arrays, key=jnp.size)
        return self._weights[table] if self._weights else None

    def places_of(self, table: int) -> list[int]:
        """Returns the places of the arrays that have a table's rows."""
        return [place for place, home in self.homes.items() if home.table == table]

    def __call__(
        self, blocks: dict[int, map_rows.Block], written: dict[int, jax.Array]
    ) -> tuple[Tree, list[jax.Array]]:
        """Returns the updates and the arrays of the new state.

        Args:
            blocks: The rows to step, and their gradients, for every table.
            written: The arrays into which earlier rounds have written their rows.
        """
        old: list[jax.Array] = list(self.old)
        for place, array in written.items():
            old[place] = array
        at = {}
        for place, home in self.homes.items():
            at[place] = blocks[home.table].rows.along(home.axis)

        # Each table, and each array of its state, gives way to a block of its rows.
        values = list(self._values)
        weights = list(self._weights)
        for table, block in blocks.items():
            values[table] = block.values
            if weights:
                weights[table] = weight_rows(weights[table], block.rows)
        arrays = list(old)
        for place, rows in at.items():
            arrays[place] = rows.take(old[place])
        if not self.keeps_rows_apart:
            arrays = self._with_harmless_padding(arrays, values, blocks)

        state = self.structure.unflatten(self._with_row_ids(arrays, blocks))
        with self._skip.told_to(state) as undo:
            updates, new_state = self._run(values, weights, state)

        new = self.structure.flatten_up_to(undo(new_state))
        for place, array in enumerate(new):
            if place in at:
                _require_same_kind(old[place], array)
                new[place] = at[place].put(old[place], array)
            elif place in self._seeds:
                new[place] = CountAndRows.of(array).count
            elif is_half(old[place]):
                new[place] = array.astype(old[place].dtype)
        return updates, new

    def _run(
        self, values: Sequence[Tree], weights: Sequence[Tree], state: Tree
    ) -> tuple[Tree, Tree]:
        params = None if self._params is None else self._grads.replace(weights, self._params)
        stacks = [
            self._grads.names[table] for table, g in self.tables.items() if view_of(g).depth > 1
        ]
        with stacked_layers.without_layers(stacks), forgotten_calls.dense_on_purpose():
            return self._inner.update(self._grads.replace(values), state, params, **self._extra)

    def _examine_rows(self) -> across_rows.Findings:
        def step(values: Arrays, weights: Arrays, arrays: Arrays) -> tuple[Tree, Tree]:
            return self._run(values, weights, self.structure.unflatten(arrays))

        def flat(array: _Shaped, table: int) -> jax.ShapeDtypeStruct:
            shape = View(array.shape, 0, view_of(self.tables[table]).depth).flat_shape
            return jax.ShapeDtypeStruct(shape, array.dtype)

        values = cast(list[_Shaped], list(self._values))
        weights: list[_Shaped] = list(self._weights)
        row_axes = {}
        for table, g in self.tables.items():
            row_axes[table] = view_of(g).axis
            values[table] = jax.ShapeDtypeStruct(view_of(g).flat_shape, wide_dtype(g))
            if weights:
                weights[table] = flat(weights[table], table)
        arrays: list[_Shaped] = list(self.old)
        for place, home in self.homes.items():
            arrays[place] = flat(arrays[place], home.table)

        return across_rows.examine(
            step,
            gradients=Argument(values, row_axes),
            weights=Argument(weights, row_axes if weights else {}),
            state=Argument(arrays, {place: home.axis for place, home in self.homes.items()}),
        )

    def _with_row_ids(
        self, arrays: Sequence[jax.Array], blocks: Mapping[int, map_rows.Block]
    ) -> list[Tree]:
        """Puts the rows' ids beside each count that seeds some rounding. See `rounding_noise`."""
        ids = {}
        for table, g in self.tables.items():
            ids[table] = RowIds.of(blocks[table].rows, g.shape)

        leaves: list[Tree] = list(arrays)
        for place, part in self._seeds.items():
            if isinstance(part.field.state, CompactState):
                rows = self._by_array(ids, within=part.path[:-1])
            else:
                rows = {self._grads.names[table]: own for table, own in ids.items()}
            leaves[place] = CountAndRows(arrays[place], rows).as_field()
        return leaves

    def _by_array(self, ids: Mapping[int, RowIds], within: paths.Path) -> dict[str, RowIds]:
        """Returns the ids of each block in one state, by the block's path within that state."""
        rows = {}
        for place, home in self.homes.items():
            path = self._parts[place].path
            if path[: len(within)] == within:
                rows[paths.dotted(path[len(within) :])] = ids[home.table]
        return rows

    def _with_harmless_padding(
        self, arrays: list[jax.Array], values: Sequence[Tree], blocks: dict[int, map_rows.Block]
    ) -> list[jax.Array]:
        """Gives the padding the state of a new row, but with no divisor of zero.

        Padding reads as zeros. A rule with no `eps` makes 0/0 of those, and a norm then spreads
        the NaN to the real rows. Our own rules always have an `eps`.
        """
        stock = [place for place in self.homes if not base.is_ours(self._parts[place].field.state)]
        if not stock:
            return arrays
        zeros = self._grads.replace(map(jnp.zeros_like, jax.tree.leaves(values)), self._params)
        fresh = paths.named(self._inner.init(zeros))

        arrays = list(arrays)
        for place in stock:
            block = arrays[place]
            filler = 1 if self._is_a_divisor(place) else fresh.get(self._parts[place].name, 0)
            if shape_of(filler) not in ((), block.shape):
                continue
            table, axis = self.homes[place]
            is_real = blocks[table].rows.ids < view_of(self.tables[table]).size
            is_real = jnp.expand_dims(is_real, [d for d in range(block.ndim) if d != axis])
            arrays[place] = jnp.where(is_real, block, jnp.asarray(filler, block.dtype))
        return arrays

    def _is_a_divisor(self, place: int) -> bool:
        holds = self._parts[place].holds
        return holds is Holds.SQUARES or (holds is Holds.UNKNOWN and place in self._divisors)


def _require_same_kind(old: jax.Array, new: jax.Array) -> None:
    if not same_kind(new, old):
        raise TypeError(
            f"A transformation inside lazy turns {old.dtype} state into {new.dtype}, which the "
            "other rows cannot follow. Have its init return that dtype."
        )
