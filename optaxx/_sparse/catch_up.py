"""Bringing rows up to date under a deferred optimizer."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._foundations import copies, meshes, nesting, paths, rows, states, visits
from optaxx._foundations.copies import Weight
from optaxx._foundations.slices import IndexedSlices
from optaxx._foundations.types import Tree
from optaxx._foundations.window import Window
from optaxx._sparse import backlog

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
    nesting.check_order(opt_state, using=states.DEFERRED)
    extras, keepers = copies.extras(opt_state), copies.keepers(opt_state)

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
            settled_at=jnp.copy(count) if indices is None else state.settled_at,
            **{slot: paths.updated(getattr(state, slot), x) for slot, x in slots.items()},
        )

    opt_state = nesting.rewrite(opt_state, states.DEFERRED, settle)
    return paths.updated(params, weights), copies.with_extras(opt_state, extras)


class _Tables(NamedTuple):
    weight: Weight
    moments: backlog.Moments
    since: jax.Array


def _settle(
    state: backlog.State, name: str, tables: _Tables, indices: ArrayLike | None, keeper: Tree
) -> _Tables:
    def settled(old: _Tables, rows_of: Window | None = None) -> _Tables:
        w = old.weight.precise()
        owed, moments = backlog.settle(state, name, old.since, w, old.moments)
        weight = old.weight.moved_to(w + owed, copies.seed(keeper, f"{name}, caught up", rows_of))
        return _Tables(weight, moments, backlog.stamp(old.since, state.rate_state.count))

    def on_rows(block: visits.Block, tables: _Tables) -> tuple[jax.Array, _Tables]:
        new = settled(
            jax.tree.map(block.rows.take, tables), Window(tables.weight.value, block.rows)
        )
        return block.values, jax.tree.map(block.rows.put, tables, new)

    if indices is None:
        return jax.tree.map(lambda x, new: new.astype(x.dtype), tables, settled(tables))
    ids, size = jnp.asarray(indices), len(tables.since)
    # A lookup counts negative ids from the end, and a row too many does no harm.
    ids = jnp.where(ids < 0, ids.astype(jnp.int32) + size, rows.valid_ids(ids, size))
    if axes := tuple(meshes.varying(ids) - meshes.varying(tables.since)):
        ids = jax.lax.all_gather(ids, axes, to="invarying")  # So that the copies stay equal.
    listed = IndexedSlices(ids, jnp.zeros_like(ids, jnp.float32), (size,))
    return visits.visit(on_rows, listed, tables.since, tables)[1]
