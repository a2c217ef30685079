"""Bringing rows up to date under deferred momentum."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._foundations import nesting, paths, rows, states
from optaxx._foundations.copies import refreshed
from optaxx._foundations.dtypes import widen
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
            ids = None if indices is None else _unique(indices[name], len(since[name]))
            w, v, last = (_take(x[name], ids) for x in (weights, trace, since))
            w = refreshed(_take(masters[name], ids), w) if name in masters else widen(w)
            owed, v = backlog.settle(state.ring, last, w, v)
            weights[name] = _put(weights[name], ids, w + owed)
            if name in masters:
                masters[name] = _put(masters[name], ids, w + owed)
            trace[name] = _put(trace[name], ids, v)
            since[name] = _put(since[name], ids, backlog.stamp(last, count))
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


def _unique(indices: ArrayLike, size: int) -> jax.Array:
    ids = rows.replicate(jnp.asarray(indices)).ravel()
    # A lookup counts negative ids from the end, and a row too many does no harm.
    ids = jnp.where(ids < 0, ids.astype(jnp.int32) + size, rows.valid_ids(ids, size))
    return rows.unique(rows.valid_ids(ids, size), size)


def _take(table: jax.Array, ids: jax.Array | None) -> jax.Array:
    return table if ids is None else rows.take(table, ids)


def _put(table: jax.Array, ids: jax.Array | None, values: jax.Array) -> jax.Array:
    return values.astype(table.dtype) if ids is None else rows.put(table, ids, values)
