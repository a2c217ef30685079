"""Any element-wise chain, run on the touched rows only."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_boolean
from optaxx._dtypes import dtype_of, is_half, shape_of, wide_dtype, widen
from optaxx._hints.derived_weights import weight_rows
from optaxx._hints.rows_in_place import WINDOWS, Window
from optaxx._hints.skipped_step import Skip
from optaxx._sparse import across_rows
from optaxx._state import base, row_axes, search
from optaxx._state.classes import LazyState, Quantized, RoundingState
from optaxx._state.order_check import check_order
from optaxx._state.traits import Does
from optaxx._state.wrapping import Inner, as_inner, transformation
from optaxx._storage import formats
from optaxx._storage.rounding_noise import CountAndRows, RowIds
from optaxx._tables import map_rows
from optaxx._tables.coalescing import coalesced
from optaxx._tables.indexed_slices import IndexedSlices, is_sparse, map_values, without_ids
from optaxx._trees import paths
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
    function sees the blocks' shapes.

    Args:
        inner: An element-wise chain, ours or stock optax.
        skip_zero_rows: Treat a listed row as idle if its whole gradient is zero. Then an id that
            is only padding, and is masked out after the lookup, does not step a real row.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `update`, if `inner` has state that cannot be sliced by row, such as
            Adafactor's factors, or takes a mean over rows. In `init`, if it acts on every row
            once in a while, as `lookahead`, `optax.MultiSteps` and a pruning schedule do.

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
        leaves = list(grads)
        if skip_zero_rows:
            leaves = [_without_zero_rows(coalesced(g)) if is_sparse(g) else g for g in leaves]
        tables = {i: g for i, g in enumerate(leaves) if is_sparse(g)}
        step = _Step(checked, grads, tables, state, params, extra)
        independent = step.has_independent_rows()

        # A table that is split by row takes its step in rounds, further down. The first call
        # steps all the other leaves, with a block of padding in that table's place.
        guides = {i: step.guide(i) for i in tables}
        later = {
            i: (g, guide)
            for i, g in tables.items()
            if independent and (guide := guides[i]) is not None and map_rows.is_split(g, guide)
        }
        visited = {
            i: map_rows.at_once(map_rows.no_rows(g), None)
            if i in later
            else map_rows.at_once(g, guides[i])
            for i, g in tables.items()
        }
        blocks = {i: block for i, (block, _) in visited.items()}
        out, new = step(blocks, {})
        steps = Leaves(out)
        values = {
            i: visited[i][1](x) if i in tables else map_values(widen, x)
            for i, x in enumerate(steps.arrays())
        }

        def on_round(
            some: list[map_rows.Block], arrays: dict[int, jax.Array]
        ) -> tuple[list[jax.Array], dict[int, jax.Array]]:
            out, new = step(blocks | dict(zip(later, some, strict=True)), arrays)
            return [Leaves(out).arrays()[i] for i in later], {j: new[j] for j in arrays}

        if later:  # Each round starts from the old counts, and keeps only its tables' new rows.
            arrays = {j: step.old[j] for j, (i, _) in step.homes.items() if i in later}
            slices, arrays = map_rows.in_rounds(on_round, list(later.values()), arrays)
            values |= dict(zip(later, slices, strict=True))
            new = [arrays.get(j, x) for j, x in enumerate(new)]
        new_state = LazyState(step.structure.unflatten(new))
        return steps.replace(values.values()), Skip.of(state).handled(new_state, "inner_state")

    return transformation(init, update)


class _Step:
    """One update of the inner transformation, on whichever rows of the tables it is given.

    A weight is known by its place `i` in `grads`, and an array of the state by its place `j`.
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
        self._inner, self._grads, self._tables = inner, grads, tables
        self._params, self._extra, self._skip = params, extra, Skip.of(state)
        self._weights = [] if params is None else grads.weights("lazy")
        # Our rules widen for themselves, and take half-precision norms faster.
        ours = all(search.within(state.inner_state, base.is_ours))
        self._values = [g if ours or is_sparse(g) else widen(g) for g in grads]
        self.old, self.structure = jax.tree.flatten(state.inner_state)
        self.homes = _homes(inner, state.inner_state, grads, params, tables)
        self._seeds = search.in_fields(state.inner_state, _seed_of)

    def guide(self, i: int) -> jax.Array | None:
        """An array whose rows are where those of a table's state are."""
        arrays = [self.old[j] for j, (owner, _) in self.homes.items() if owner == i]
        return max(arrays or self._weights[i : i + 1], key=jnp.size, default=None)

    def has_independent_rows(self) -> bool:
        """Whether each row's step depends on that row alone. Raises on a mean over rows."""
        axes = {i: g.axis for i, g in self._tables.items()}
        values = [
            jax.ShapeDtypeStruct(g.shape, wide_dtype(g)) if is_sparse(g) else g
            for g in self._values
        ]
        return across_rows.examine(
            lambda values, weights, old: self._run(values, weights, self.structure.unflatten(old)),
            [values, self._weights, self.old],
            [axes, axes if self._weights else {}, {j: axis for j, (_, axis) in self.homes.items()}],
        )

    def __call__(
        self, blocks: dict[int, map_rows.Block], written: dict[int, jax.Array]
    ) -> tuple[Tree, list[jax.Array]]:
        """The updates and the arrays of the new state. `written` holds those of earlier rounds."""
        old: list[jax.Array] = list((dict(enumerate(self.old)) | written).values())
        windows = {
            j: Window(old[j], blocks[i].rows.along(axis)) for j, (i, axis) in self.homes.items()
        }
        values = [blocks[i].values if i in blocks else g for i, g in enumerate(self._values)]
        weights = [
            weight_rows(w, blocks[i].rows) if i in blocks else w
            for i, w in enumerate(self._weights)
        ]
        rows = {
            self._grads.names[i]: RowIds(blocks[i].rows.ids, g.axis, g.shape)
            for i, g in self._tables.items()
        }
        arrays = [windows[j].read() if j in windows else x for j, x in enumerate(old)]
        before = self.structure.unflatten(
            CountAndRows(x, rows).as_field() if self._seeds[j] else x for j, x in enumerate(arrays)
        )
        with (
            WINDOWS.holding((arrays[j], window) for j, window in windows.items()),
            self._skip.told_to(before) as undo,
        ):
            out, after = self._run(values, weights, before)

        new = self.structure.flatten_up_to(undo(after))
        for j, x in enumerate(new):
            if j in windows:
                new[j] = windows[j].table_with(x)
            elif self._seeds[j]:
                new[j] = CountAndRows.of(x).count
            elif is_half(old[j]):
                new[j] = x.astype(old[j].dtype)
        return out, new

    def _run(
        self, values: Sequence[Tree], weights: Sequence[Tree], state: Tree
    ) -> tuple[Tree, Tree]:
        seen = None if self._params is None else self._grads.replace(weights, self._params)
        return self._inner.update(self._grads.replace(values), state, seen, **self._extra)


def _without_zero_rows(g: IndexedSlices) -> IndexedSlices:
    return without_ids(g, ~g.values.any([d for d in range(g.ndim) if d != g.axis]))


def _homes(
    inner: Inner, state: Tree, grads: Leaves, params: Tree, tables: dict[int, IndexedSlices]
) -> dict[int, tuple[int, int]]:
    """For each array of `state` that belongs to a table, that table and the axis of its rows."""
    if not tables:
        return {}
    shapes = (jax.ShapeDtypeStruct(shape_of(g), dtype_of(g)) for g in grads)
    weights = Leaves(grads.replace(shapes) if params is None else params)
    places = {weights.names.index(grads.names[i]): i for i in tables}
    owners = row_axes.owners(
        state, inner.init, weights, {k: tables[i].axis for k, i in places.items()}
    )
    whole = search.within(state, _needs_whole_table)
    coded = search.within(state, lambda node: isinstance(node, Quantized))
    homes = {}
    for j, (owner, x) in enumerate(zip(owners, jax.tree.leaves(state), strict=True)):
        match owner:
            case None | row_axes.Owner(int(), None):
                continue  # It is shared by all the rows, as a count or a trust ratio is.
            case row_axes.Owner(int(weight), int(axis)):
                if weight not in places:
                    continue
                g = tables[places[weight]]
                if g.axis and x.dtype.kind in "iu" and coded[j]:
                    raise ValueError(
                        f"{weights.names[weight]!r} is looked up by column, but state_dtype=int8 "
                        "keeps a scale for each row. Give it bfloat16 state, with param_groups."
                    )
                like_table = (x.shape, axis) == (g.shape[: x.ndim if coded[j] else None], g.axis)
                if not whole[j] and (like_table or math.prod(x.shape) == x.shape[axis]):
                    homes[j] = places[weight], axis
                    continue
        raise ValueError(
            f"lazy cannot slice the state {list(paths.named(state))[j]!r} of shape {x.shape} by "
            "row: it must have the table's shape, or one number a row, and no row may depend on "
            "another. Give the table an element-wise rule, with param_groups if the other leaves "
            "need this one."
        )
    return homes


def _seed_of(state: Tree) -> list[str]:
    """The field that seeds a state's rounding, and so needs the rows' ids. See `rounding_noise`."""
    rule = search.traits_of(state).does & Does.ROUNDS_SLOTS
    rounds = rule and any(dtype_of(x).itemsize < 4 for x in jax.tree.leaves(state))
    return ["count"] if rounds or isinstance(state, RoundingState) else []


def _needs_whole_table(node: Tree) -> bool:
    return isinstance(node, tuple) and bool(search.traits_of(node).does & Does.NEEDS_WHOLE_TABLE)
