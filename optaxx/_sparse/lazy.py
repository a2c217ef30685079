"""Any element-wise chain, run on the touched rows only."""

import math
from collections.abc import Sequence

import jax
import optax

from optaxx._foundations import checks, nesting, notes, ownership, paths, storage, window
from optaxx._foundations.copies import weight_rows
from optaxx._foundations.dtypes import dtype_of, is_half, shape_of, widen
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.slices import (
    IndexedSlices,
    Leaf,
    all_coalesced,
    is_sparse,
    map_values,
    with_values,
    without_ids,
)
from optaxx._foundations.states import LazyState
from optaxx._foundations.traits import Does
from optaxx._foundations.transform import Inner, as_inner, transformation
from optaxx._foundations.types import Tree
from optaxx._foundations.verdict import Verdict
from optaxx._foundations.window import Window
from optaxx._sparse import row_means


def lazy(
    inner: optax.GradientTransformation, *, skip_zero_rows: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Updates only the rows that a sparse gradient lists. This changes the algorithm.

    For each `IndexedSlices` it merges duplicates, gathers those rows of the weights and of
    their state, runs `inner` on the dense blocks, and writes the state back. The state may
    have the table's shape, or one number a row. Dense leaves go through `inner` as usual.
    Stock optax's state is float32 or wider here, whatever the weights are.

    An idle row keeps its weights and state bit for bit: it neither coasts nor decays, and
    nothing is made up later. By default a listed row takes a step even if its gradient is zero.
    Step counts are shared by all rows, and advance on every step.

    A per-tensor rule sees the touched rows as the whole tensor. Clipping is unaffected,
    but a trust ratio compares the norms of those rows, not of the table. Likewise a mask
    function sees the blocks' shapes.

    Args:
        inner: An element-wise chain, ours or stock optax.
        skip_zero_rows: Treat a listed row as idle if its whole gradient is zero. Then an id that
            is only padding, and is masked out after the lookup, does not step a real row.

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
    skip_zero_rows = checks.boolean("skip_zero_rows", skip_zero_rows)

    def init(params: Tree) -> LazyState:
        return nesting.check_order(LazyState(storage.init_wide(checked.init, params)))

    def update(
        updates: Tree, state: LazyState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LazyState]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        merged = _merged(grads, state, skip_zero_rows=skip_zero_rows)
        tables = {i: g for i, g in enumerate(merged) if is_sparse(g)}
        old, structure = jax.tree.flatten(state.inner_state)
        windows = _windows(checked, state.inner_state, grads, params, tables)

        # Our rules widen for themselves, and take half-precision norms faster.
        ours = all(nesting.within(state.inner_state, notes.is_ours))
        values = [g.values if is_sparse(g) else g if ours else widen(g) for g in merged]
        weights = [] if params is None else list(grads.weights("lazy"))
        for i, g in tables.items() if weights else ():
            weights[i] = weight_rows(weights[i], g.indices, g.axis)
        arrays = [windows[j].read() if j in windows else x for j, x in enumerate(old)]

        def run(values: Sequence[Tree], weights: Sequence[Tree], state: Tree) -> tuple[Tree, Tree]:
            seen = None if params is None else grads.replace(weights, params)
            return checked.update(grads.replace(values), state, seen, **extra)

        table_axes = {i: g.axis for i, g in tables.items()}
        row_means.refuse(
            lambda values, weights, arrays: run(values, weights, structure.unflatten(arrays)),
            [values, weights, arrays],
            [table_axes, table_axes if weights else {}, {j: w.axis for j, w in windows.items()}],
        )
        before = structure.unflatten(arrays)
        mirror = structure.unflatten(windows.get(j, x) for j, x in enumerate(arrays))
        out, after = run(values, weights, window.offer(verdict.tell(before), mirror))

        written = structure.flatten_up_to(window.reported(after))
        new = structure.flatten_up_to(verdict.undo(after, before))
        for j, x in enumerate(new):
            if isinstance(home := written[j], Window):
                new[j] = home.table
            elif j in windows:
                new[j] = windows[j].write(x).table
            elif is_half(old[j]):
                new[j] = x.astype(old[j].dtype)
        steps = Leaves(out)
        out = steps.replace(
            with_values(tables[i], widen(x)) if i in tables else map_values(widen, x)
            for i, x in enumerate(steps)
        )
        return out, verdict.vouch(LazyState(structure.unflatten(new)), "inner_state")

    return transformation(init, update)


def _merged(grads: Leaves, state: LazyState, *, skip_zero_rows: bool) -> list[Leaf]:
    """The gradients, in which each row that takes a step is listed once."""
    merged = list(grads)
    if skip_zero_rows:
        merged = [_without_zero_rows(g) if is_sparse(g) else g for g in all_coalesced(merged)]
    if any(map(is_half, jax.tree.leaves(state))):
        # Stochastic rounding goes by a row's place in the block, so that must not vary.
        merged = [g.coalesce() if is_sparse(g) else g for g in merged]
    return all_coalesced(merged)


def _without_zero_rows(g: IndexedSlices) -> IndexedSlices:
    return without_ids(g, ~g.values.any([d for d in range(g.ndim) if d != g.axis]))


def _windows(
    inner: Inner, state: Tree, grads: Leaves, params: Tree, tables: dict[int, IndexedSlices]
) -> dict[int, Window]:
    """The touched rows of each array of `state` that belongs to a table, by its place."""
    if not tables:
        return {}
    shapes = (jax.ShapeDtypeStruct(shape_of(g), dtype_of(g)) for g in grads)
    weights = Leaves(grads.replace(shapes) if params is None else params)
    places = {weights.names.index(grads.names[i]): g for i, g in tables.items()}
    owners = ownership.owners(state, inner.init, weights, {i: g.axis for i, g in places.items()})
    whole = nesting.within(state, _needs_whole_table)
    windows = {}
    for j, (owner, x) in enumerate(zip(owners, jax.tree.leaves(state), strict=True)):
        match owner:
            case None | ownership.Owner(int(), None):
                continue  # It is shared by all the rows, as a count or a trust ratio is.
            case ownership.Owner(int(weight), int(axis)):
                if (g := places.get(weight)) is None:
                    continue
                like_table = (x.shape, axis) == (g.shape, g.axis)
                if not whole[j] and (like_table or math.prod(x.shape) == x.shape[axis]):
                    windows[j] = Window(x, g.indices, axis)
                    continue
        raise ValueError(
            f"lazy cannot slice the state {list(paths.named(state))[j]!r} of shape {x.shape} by "
            "row: it must have the table's shape, or one number a row, and no row may depend on "
            "another. Give the table an element-wise rule, with param_groups if the other leaves "
            "need this one."
        )
    return windows


def _needs_whole_table(node: Tree) -> bool:
    return isinstance(node, tuple) and bool(nesting.traits_of(node).does & Does.NEEDS_WHOLE_TABLE)
