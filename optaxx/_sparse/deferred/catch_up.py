"""Bringing rows up to date under a deferred optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import is_float, is_integer, shape_of
from optaxx._precision.storage import precise_weights
from optaxx._precision.storage.precise_weights import Weight
from optaxx._precision.storage.rounding_noise import RowIds
from optaxx._sparse.deferred import backlog
from optaxx._state import classes, search
from optaxx._state.base import check_state, require_parameters
from optaxx._state.checks import forgotten_calls
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes.sparse import Settled
from optaxx._tables import gather_scatter, map_rows, views
from optaxx._tables.arithmetic import early_ids
from optaxx._tables.indexed_slices import IndexedSlices, by_depth, is_sparse, only_ids, view_of
from optaxx._tables.views import Index, View
from optaxx._trees import paths
from optaxx._trees.leaves import misfit
from optaxx._types import Shape, Tree

Params = TypeVar("Params")
State = TypeVar("State")
_Lookup = Index | IndexedSlices
_Ids = _Lookup | Sequence[_Lookup]


def catch_up(
    params: Params, opt_state: State, indices: Mapping[str, _Ids] | Params | None = None
) -> tuple[Params, State]:
    """Applies the steps that `deferred_momentum` and `deferred_adam` have put off.

    For a batch, call it inside the jitted, donated train step, which raises without it. Outside
    such a step it copies the tables. With no deferred optimizer in the chain it changes nothing.

    Catch up every row before a step on which a table's gradient is `None`. Otherwise the rows that
    are behind take that step as an idle one, and count in `stale_rows`. If that goes on, they get
    only the latest 2,047 of the steps that they are owed.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.
        indices: The rows that are about to be looked up. Pass this batch's sparse gradients, of
            which only the ids are computed under `jit`. They leave out any lookup that has no
            gradient. Or pass the ids by the path of their table: an array of any shape, or a tuple
            of arrays. The rows of a stack are `(tables, ids, ...)`, with the three dots. `None`
            means every row of every table.

    Returns:
        The parameters and the state. Keep both or neither.

    Raises:
        ValueError: If a path is unknown, or something changes the updates after
            a deferred optimizer.

    Examples:
        >>> tx, w = optaxx.deferred_momentum(0.1), {"table": jnp.ones((100, 8))}
        >>> grad = optaxx.sparse_value_and_grad(lambda w, ids: w["table"][ids].sum(), "table")
        >>> w, state = catch_up(w, tx.init(w), grad(w, jnp.array([3, 7]))[1])
        >>> w, state = catch_up(w, state, {"table": jnp.array([3, 7])})  # The same, by hand.
    """
    check_state(opt_state)
    require_parameters(params)
    weights = paths.named(params)
    listed = None if indices is None else _by_table(indices, weights)
    check_order(opt_state, using=classes.DEFERRED)
    extras = precise_weights.extras(opt_state)
    keepers = precise_weights.keepers(opt_state)

    def settle(state: backlog.State) -> backlog.State:
        if not isinstance(state.since, dict):  # It has no weight with any rows.
            return state
        slots = {slot: paths.named(getattr(state, slot)) for slot in backlog.slots(state)}
        since = dict(state.since)
        names = list(since) if listed is None else sorted(since.keys() & listed.keys())
        for name in names:
            old = _Tables(
                weight=Weight(weights[name], extras.get(name)),
                moments=tuple(arrays[name] for arrays in slots.values()),
                since=since[name],
            )
            ids = None if listed is None else listed[name]
            new = _settle(state, name, old, ids, keepers.get(name, state.rate_state))

            weights[name] = new.weight.value
            if new.weight.extra is not None:
                extras[name] = new.weight.extra
            for arrays, moment in zip(slots.values(), new.moments, strict=True):
                arrays[name] = moment
            since[name] = new.since
            if listed is not None:
                forgotten_calls.CAUGHT_UP.put(new.since, name)

        fields = {slot: paths.updated(getattr(state, slot), x) for slot, x in slots.items()}
        if listed is None:
            fields["settled_at"] = Settled.at(state.rate_state.count).stored
        return state._replace(since=since, **fields)

    opt_state = search.rewrite(opt_state, classes.DEFERRED, settle)
    return paths.updated(params, weights), precise_weights.with_extras(opt_state, extras)


def _by_table(indices: Tree, weights: Mapping[str, jax.Array]) -> dict[str, list[_Listed] | None]:
    """Returns the ids for each table, or `None` for all its rows, from any form of `indices`."""
    gradients = _are_gradients(indices, weights)
    if gradients and not (isinstance(indices, Mapping) and indices.keys() <= weights.keys()):
        indices = paths.named(indices)
    if not isinstance(indices, Mapping):
        raise TypeError(
            "indices must be sparse gradients, or a mapping from tables' paths to ids, got "
            f"{type(indices).__name__}."
        )
    unknown = [name for name in indices if name not in weights]
    if unknown:
        raise ValueError(
            f"indices names {paths.preview(unknown)}, but the parameters are "
            f"{paths.preview(weights)}."
        )

    found: dict[str, list[_Listed] | None] = {}
    for name, given in indices.items():
        if given is None and not gradients:
            found[name] = None
            continue
        ids = []
        for x in jax.tree.leaves(given, is_leaf=_is_one_array):
            if is_sparse(x) and x.shape != shape_of(weights[name]):
                raise misfit(name, x.shape, shape_of(weights[name]), "parameter")
            # A dense gradient steps every row, so none is left behind.
            if is_sparse(x):
                ids.append(_Listed(view_of(x), early_ids(x), is_by_hand=False))
            elif not gradients or isinstance(x, list | tuple) or is_integer(x):
                ids.append(_by_hand(name, cast(Index, x), shape_of(weights[name])))
        if ids:
            found[name] = ids
    return found


class _Listed(NamedTuple):
    """The rows of one lookup."""

    view: View
    ids: jax.Array
    is_by_hand: bool


def _by_hand(name: str, given: Index, shape: Shape) -> _Listed:
    view, indices = views.named_rows(name, given, shape)
    valid = []
    for index, size in zip(map(jnp.asarray, indices), shape, strict=False):
        # A lookup counts negative ids from the end, and a row too many does no harm.
        ids = gather_scatter.valid_ids(index, size)
        valid.append(jnp.where(index < 0, index.astype(jnp.int32) + size, ids))
    return _Listed(view, view.ids(jnp.broadcast_arrays(*valid)), is_by_hand=True)


def _are_gradients(indices: Tree, weights: Mapping[str, jax.Array]) -> bool:
    """Whether these are gradients, which may all be dense, and not ids."""
    if any(map(is_sparse, jax.tree.leaves(indices, is_leaf=is_sparse))):
        return True
    floats = [(paths.dotted(path), x) for path, x in paths.arrays(indices) if is_float(x)]
    return bool(floats) and all(
        name in weights and shape_of(x) == shape_of(weights[name]) for name, x in floats
    )


def _is_one_array(x: object) -> bool:
    """Whether this is a sparse gradient, an index of a stack, or ids as Python numbers."""
    is_written_out = isinstance(x, list | tuple) and all(type(i) is int for i in x)
    return is_sparse(x) or views.is_stack_index(x) or is_written_out


class _Tables(NamedTuple):
    """All the arrays of one weight that catching up changes."""

    weight: Weight
    moments: backlog.Moments
    since: jax.Array


def _settle(
    state: backlog.State, name: str, tables: _Tables, indices: list[_Listed] | None, keeper: Tree
) -> _Tables:
    def settled(old: _Tables, rows: RowIds | None = None) -> _Tables:
        w = old.weight.precise()
        owed, moments = backlog.settle(state, name, old.since, w, old.moments)
        weight = old.weight.moved_by(owed, precise_weights.seed(keeper, f"{name}, caught up", rows))
        return _Tables(weight, moments, backlog.stamp(old.since, state.rate_state.count))

    def on_rows(block: map_rows.Block, tables: _Tables) -> tuple[jax.Array, _Tables]:
        new = settled(
            jax.tree.map(block.rows.take, tables),
            RowIds.of(block.rows, tables.weight.value.shape),
        )
        return block.values, jax.tree.map(block.rows.put, tables, new)

    if indices is None:
        return jax.tree.map(lambda x, new: new.astype(x.dtype), tables, settled(tables))
    # If a table is no stack, a gradient by column steps every row, so none is left behind.
    indices = [listed for listed in indices if listed.view.axis < tables.since.ndim]
    if not indices:
        return tables
    first, *others = (_rows_of_stamps(name, listed, tables.since) for listed in indices)
    return map_rows.visit(on_rows, sum(others, first), tables.since, tables)[1]


def _rows_of_stamps(name: str, listed: _Listed, since: jax.Array) -> IndexedSlices:
    """Returns slices of the stamps, of which only the ids matter."""
    view, ids, is_by_hand = listed
    if is_by_hand and view.depth < since.ndim:
        raise ValueError(f"{name!r} is a stack of tables, so name its rows as {views.STACK_FORM}.")
    axes = tuple(meshes.varying(ids) - meshes.varying(since))
    if axes:
        ids = meshes.all_gather(ids, axes)  # So that the copies stay equal.

    if view.depth > since.ndim:
        parts_of_a_row = view.size // since.size
        ids = jnp.minimum(ids, view.size) // parts_of_a_row
    view = View(since.shape, view.axis, min(view.depth, since.ndim))
    return by_depth(only_ids(ids, view), since.ndim)
