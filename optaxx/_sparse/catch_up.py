"""Bringing rows up to date under deferred momentum."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._foundations import meshes, nesting, paths, rows, states, visits
from optaxx._foundations.copies import refreshed
from optaxx._foundations.dtypes import widen
from optaxx._foundations.slices import IndexedSlices
from optaxx._sparse import backlog

Params = TypeVar("Params")
State = TypeVar("State")


def catch_up(
    params: Params, opt_state: State, indices: Mapping[str, ArrayLike] | None = None
) -> tuple[Params, State]:
    """Applies the steps that `deferred_momentum` has put off.

    Call it inside the jitted, donated train step; elsewhere it copies the tables. With no
    `deferred_momentum` in the chain it changes nothing.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.
        indices: The ids about to be looked up, by the path of their table, in any shape.
            `None` means every row of every table.

    Returns:
        The parameters and the state. Keep both or neither.

    Raises:
        ValueError: If a path is unknown, or something changes the updates after
            `deferred_momentum`.

    Examples:
        >>> tx, w = optaxx.deferred_momentum(0.1), {"table": jnp.ones((100, 8))}
        >>> w, state = catch_up(w, tx.init(w), {"table": jnp.array([3, 7])})
    """
    weights = paths.named(params)
    if unknown := [name for name in indices or {} if name not in weights]:
        raise ValueError(
            f"indices names {paths.preview(unknown)}, but the parameters are "
            f"{paths.preview(weights)}."
        )
    nesting.check_order(opt_state, using=(states.DeferredState,))
    masters: dict[str, jax.Array] = {}
    for found in nesting.find(opt_state, states.DeferredState):
        for wrapper in found.around():
            if isinstance(wrapper, states.MasterState):
                masters.update(paths.named(wrapper.master))

    def settle(state: states.DeferredState) -> states.DeferredState:
        if not isinstance(state.since, dict):
            return state
        trace, since, count = (paths.named(state.trace), dict(state.since), state.rate_state.count)
        for name in since if indices is None else since.keys() & indices.keys():
            tables = _Tables(weights[name], masters.get(name), trace[name], since[name])
            tables = _settle(tables, state.ring, count, None if indices is None else indices[name])
            weights[name], master, trace[name], since[name] = tables
            if master is not None:
                masters[name] = master
        return state._replace(
            trace=paths.updated(state.trace, trace),
            since=since,
            settled_at=jnp.copy(count) if indices is None else state.settled_at,
        )

    opt_state = nesting.rewrite(opt_state, states.DeferredState, settle)
    opt_state = nesting.rewrite(
        opt_state,
        states.MasterState,
        lambda state: state._replace(master=paths.updated(state.master, masters)),
    )
    return paths.updated(params, weights), opt_state


class _Tables(NamedTuple):
    weight: jax.Array
    master: jax.Array | None
    trace: jax.Array
    since: jax.Array


def _settle(
    tables: _Tables, ring: jax.Array, count: jax.Array, indices: ArrayLike | None
) -> _Tables:
    def settled(old: _Tables) -> _Tables:
        w = widen(old.weight) if old.master is None else refreshed(old.master, old.weight)
        owed, v = backlog.settle(ring, old.since, w, old.trace)
        master = None if old.master is None else w + owed
        return _Tables(w + owed, master, v, backlog.stamp(old.since, count))

    def on_rows(block: visits.Block, tables: _Tables) -> tuple[jax.Array, _Tables]:
        new = settled(jax.tree.map(block.rows.take, tables))
        return block.values, jax.tree.map(block.rows.put, tables, new)

    if indices is None:
        return jax.tree.map(lambda x, new: new.astype(x.dtype), tables, settled(tables))
    ids, size = jnp.asarray(indices), len(tables.since)
    # A lookup counts negative ids from the end, and a row too many does no harm.
    ids = jnp.where(ids < 0, ids.astype(jnp.int32) + size, rows.valid_ids(ids, size))
    if copies := tuple(meshes.varying(ids) - meshes.varying(tables.since)):
        ids = jax.lax.all_gather(ids, copies, to="invarying")  # So that the copies stay equal.
    listed = IndexedSlices(ids, jnp.zeros_like(ids, jnp.float32), (size,))
    return visits.visit(on_rows, listed, tables.since, tables)[1]
