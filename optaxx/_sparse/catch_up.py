"""Bringing rows up to date under a deferred optimizer."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._backends import meshes
from optaxx._sparse import backlog
from optaxx._state import classes, search
from optaxx._state.order_check import check_order
from optaxx._storage import precise_weights
from optaxx._storage.precise_weights import Weight
from optaxx._storage.rounding_noise import RowIds
from optaxx._tables import gather_scatter, map_rows
from optaxx._tables.indexed_slices import IndexedSlices
from optaxx._trees import paths
from optaxx._types import Tree

Params = TypeVar("Params")
State = TypeVar("State")


def catch_up(
    params: Params, opt_state: State, indices: Mapping[str, ArrayLike] | None = None
) -> tuple[Params, State]:
    """Applies the steps that `deferred_momentum` and `deferred_adam` have put off.

    Call it inside the jitted, donated train step; elsewhere it copies the tables. With no
    deferred optimizer in the chain it changes nothing.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.
        indices: The ids about to be looked up, by the path of their table, in any shape.
            `None` means every row of every table.

    Returns:
        The parameters and the state. Keep both or neither.

    Raises:
        ValueError: If a path is unknown, or something changes the updates after
            a deferred optimizer.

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
    check_order(opt_state, using=classes.DEFERRED)
    extras, keepers = precise_weights.extras(opt_state), precise_weights.keepers(opt_state)

    def settle(state: backlog.State) -> backlog.State:
        if not isinstance(state.since, dict):
            return state
        slots = {slot: paths.named(getattr(state, slot)) for slot in backlog.slots(state)}
        since, count = dict(state.since), state.rate_state.count
        for name in since if indices is None else sorted(since.keys() & indices.keys()):
            moments = tuple(arrays[name] for arrays in slots.values())
            tables = _Tables(Weight(weights[name], extras.get(name)), moments, since[name])
            ids = None if indices is None else indices[name]
            (weights[name], extra), moments, since[name] = _settle(
                state, name, tables, ids, keepers.get(name)
            )
            for arrays, x in zip(slots.values(), moments, strict=True):
                arrays[name] = x
            if extra is not None:
                extras[name] = extra
        return state._replace(
            since=since,
            settled_at=~count if indices is None else state.settled_at,
            **{slot: paths.updated(getattr(state, slot), x) for slot, x in slots.items()},
        )

    opt_state = search.rewrite(opt_state, classes.DEFERRED, settle)
    return paths.updated(params, weights), precise_weights.with_extras(opt_state, extras)


class _Tables(NamedTuple):
    weight: Weight
    moments: backlog.Moments
    since: jax.Array


def _settle(
    state: backlog.State, name: str, tables: _Tables, indices: ArrayLike | None, keeper: Tree
) -> _Tables:
    def settled(old: _Tables, rows: RowIds | None = None) -> _Tables:
        w = old.weight.precise()
        owed, moments = backlog.settle(state, name, old.since, w, old.moments)
        weight = old.weight.moved_by(owed, precise_weights.seed(keeper, f"{name}, caught up", rows))
        return _Tables(weight, moments, backlog.stamp(old.since, state.rate_state.count))

    def on_rows(block: map_rows.Block, tables: _Tables) -> tuple[jax.Array, _Tables]:
        new = settled(
            jax.tree.map(block.rows.take, tables),
            RowIds(block.rows.ids, 0, tables.weight.value.shape),
        )
        return block.values, jax.tree.map(block.rows.put, tables, new)

    if indices is None:
        return jax.tree.map(lambda x, new: new.astype(x.dtype), tables, settled(tables))
    ids, size = jnp.asarray(indices), len(tables.since)
    # A lookup counts negative ids from the end, and a row too many does no harm.
    ids = jnp.where(ids < 0, ids.astype(jnp.int32) + size, gather_scatter.valid_ids(ids, size))
    if axes := tuple(meshes.varying(ids) - meshes.varying(tables.since)):
        ids = jax.lax.all_gather(ids, axes, to="invarying")  # So that the copies stay equal.
    listed = IndexedSlices(ids, jnp.zeros_like(ids, jnp.float32), (size,))
    return map_rows.visit(on_rows, listed, tables.since, tables)[1]
