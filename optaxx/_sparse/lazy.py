"""Any element-wise chain, run on the touched rows only."""

from typing import Any

import jax
import numpy as np
import optax

from optaxx._foundations import checks, nesting, paths, rows
from optaxx._foundations.dtypes import widen
from optaxx._foundations.guard import KEYWORD, Guard
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.slices import IndexedSlices, is_sparse, map_values
from optaxx._foundations.states import LazyState, LookaheadState, PruneState


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Updates only the rows that a sparse gradient lists. This changes the algorithm.

    For each `IndexedSlices` it merges duplicates, gathers those rows of the weights and of
    every weight-shaped state, runs `inner` on the dense blocks, and writes the state back.
    Dense leaves go through `inner` as usual.

    An idle row keeps its weights and state bit for bit: it neither coasts nor decays, and
    nothing is made up later. A listed row takes a step even if its gradient is zero. Step
    counts are shared by all rows, and advance on every step.

    A per-tensor rule sees the touched rows as the whole tensor. Clipping is unaffected,
    but a trust ratio compares the norms of those rows, not of the table. Likewise a mask
    function sees the blocks' shapes.

    Args:
        inner: An element-wise chain, ours or stock optax.

    Raises:
        ValueError: In `update`, if `inner` has state that cannot be sliced by row, such as
            Adafactor's factors. In `init`, if it acts on every row once in a while, as
            `lookahead`, `optax.MultiSteps` and a pruning schedule do.

    Examples:
        >>> tx, table = lazy(optax.adam(0.5)), jnp.zeros((3, 1))
        >>> g = IndexedSlices([2], [[4.0]], table.shape)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> print(optax.apply_updates(table, updates).ravel().round(3))
        [ 0.   0.  -0.5]
    """
    checked = checks.transformation("inner", inner)

    def init(params: optax.Params) -> LazyState:
        inner_state = checked.init(params)
        _refuse_periodic(inner_state)
        return LazyState(inner_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads, guard = Leaves(updates, params), Guard.of(extra)
        tables = {i: g.coalesce() for i, g in enumerate(grads) if is_sparse(g)}
        old, structure = jax.tree.flatten(state.inner_state)
        owners = _owners(checked, grads, updates if params is None else params, state)

        blocks = {j: _Block(old[j], tables[i], guard) for j, i in enumerate(owners) if i in tables}
        if params is not None:
            weights = list(grads.weights("lazy"))
            for i, g in tables.items():
                weights[i] = rows.take(weights[i], g.indices, g.axis)
            params = grads.replace(weights, params)
        out, new = checked.update(
            grads.replace(tables[i].values if i in tables else g for i, g in enumerate(grads)),
            structure.unflatten(blocks[j].rows if j in blocks else x for j, x in enumerate(old)),
            params,
            **{**extra, KEYWORD: guard},
        )
        new = structure.flatten_up_to(new)
        for j, block in blocks.items():
            new[j] = block.table_with(new[j])
        steps = Leaves(out)
        wide = (map_values(widen, x) for x in steps)
        out = steps.replace(tables[i]._holding(x) if i in tables else x for i, x in enumerate(wide))
        return out, LazyState(structure.unflatten(new))

    return optax.GradientTransformationExtraArgs(init, update)


def _refuse_periodic(inner_state: optax.OptState) -> None:
    """What acts on every row once in a while would reach only the rows of that step."""
    nesting.refuse(
        inner_state,
        (optax.MultiStepsState, optax.ApplyEvery),
        "Inside lazy, optax.MultiSteps and apply_every would emit only the last microbatch's "
        "rows. Add the sparse gradients up instead, and update once.",
    )
    nesting.refuse(
        inner_state,
        LookaheadState,
        "Inside lazy, lookahead would sync only the touched rows. Put it outside, or use "
        "param_groups to give it the dense leaves alone.",
    )
    if any(f.state.count is not None for f in nesting.find(inner_state, PruneState)):
        raise ValueError(
            "Inside lazy, a pruning schedule would rank the touched rows alone. Put prune outside."
        )


class _Block:
    """The touched rows of one weight-shaped state.

    A rule that `hold`s its new rows has them written at once, and goes on with rows read
    back from the table. XLA then needs no buffer for the old rows, which nearly halves the
    step on CPU.
    """

    def __init__(self, table: jax.Array, grad: IndexedSlices, guard: Guard) -> None:
        self._table, self._ids, self._axis = table, grad.indices, grad.axis
        self._guard = guard
        self.rows = rows.take(table, self._ids, self._axis)
        self._known = self.rows, table
        guard.redirect(self.rows, self._store)

    def table_with(self, new_rows: jax.Array) -> jax.Array:
        """The whole state, with the touched rows replaced."""
        if new_rows is self._known[0]:
            return self._known[1]
        return self._guard.hold_rows(self._table, self._ids, new_rows, self._axis)

    def _store(self, new_rows: jax.Array) -> jax.Array:
        table = self.table_with(new_rows)
        self._known = rows.take(table, self._ids, self._axis), table
        return self._known[0]


def _owners(
    inner: optax.GradientTransformation, grads: Leaves, params: Any, state: LazyState
) -> list[int]:
    """For each leaf of the state, the sparse leaf whose rows it holds, or -1.

    Each table is given a row count that occurs nowhere else, and the state of such
    parameters shows where that count ends up.
    """
    actual = [(path, x) for path, x in paths.flatten(state.inner_state) if x is not None]
    if not any(map(is_sparse, grads)):
        return [-1] * len(actual)
    unused = 1 + max(n for _, x in actual + [((), g) for g in grads] for n in (0, *np.shape(x)))
    weights, resized = grads.of(params), {}
    for i, g in enumerate(grads):
        if is_sparse(g):
            shape = (*g.shape[: g.axis], unused + i, *g.shape[g.axis + 1 :])
            resized[i] = jax.ShapeDtypeStruct(shape, weights[i].dtype)

    def init(tables: dict[int, Any]) -> Any:
        return inner.init(grads.replace((tables.get(i, w) for i, w in enumerate(weights)), params))

    probed = dict(paths.flatten(jax.eval_shape(init, resized)))
    tables = {(resized[i].shape, g.shape): i for i, g in enumerate(grads) if i in resized}
    owners = []
    for path, x in actual:
        before, after = np.shape(x), np.shape(probed.get(path, x))
        if after != before and (after, before) not in tables:
            raise ValueError(
                f"lazy cannot slice the state {paths.dotted(path)!r} of shape {before} by "
                "row: it depends on a table without having its shape. Give the table an "
                "element-wise rule, with param_groups if the other leaves need this one."
            )
        owners.append(tables.get((after, before), -1))
    return owners
