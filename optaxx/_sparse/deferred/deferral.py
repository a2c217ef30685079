"""The step of a deferred optimizer: its rule, on the rows of the batch, after their backlog."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx._backends import meshes
from optaxx._dtypes import wide_dtype, widen
from optaxx._precision.storage.rounded_updates import rounded
from optaxx._precision.storage.rounding_noise import CountAndRows
from optaxx._sparse.deferred import backlog
from optaxx._sparse.deferred.backlog import Change, Moments
from optaxx._state.checks import forgotten_calls, link_order
from optaxx._state.classes import DeferredAdamState, DeferredState, LearningRateState
from optaxx._state.classes.sparse import Settled
from optaxx._state.gathered import dense
from optaxx._state.hints import weight_rows
from optaxx._state.skipped_step import Skip
from optaxx._tables import map_rows
from optaxx._tables.indexed_slices import is_sparse, only_ids, view_of
from optaxx._trees import stacked_tables
from optaxx._trees.leaves import Leaves, addable, as_dict, by_path
from optaxx._trees.masks import Mask
from optaxx._types import ByPath, Scalar, Schedule, Tree

S = TypeVar("S", DeferredState, DeferredAdamState)
_Carry = tuple[Moments, jax.Array, jax.Array]  # The tables of moments and stamps, and a count.
_ADVICE = "The result is right, but slow. Name it in the deferred optimizer's stacked=."


class CommonFields(NamedTuple):
    """The fields that every deferred optimizer's state has."""

    rate_state: LearningRateState
    since: ByPath
    ring: jax.Array
    settled_at: jax.Array
    stale_rows: jax.Array


def start(leaves: Leaves, stacked: Mask, schedule: Schedule, no_steps: np.ndarray) -> CommonFields:
    """Returns those fields as they are before the first step."""
    since = {}
    for name, zeros in zip(leaves.names, stacked_tables.counters(leaves, stacked), strict=True):
        if zeros.ndim:
            since[name] = zeros
    count = jnp.zeros((), jnp.int32)
    widest_real = jnp.finfo(jnp.result_type(jnp.float32, *map(wide_dtype, leaves))).dtype
    return CommonFields(
        rate_state=LearningRateState(count, jnp.array(schedule(count), jnp.float32)),
        since=by_path(since),
        ring=backlog.empty_ring(no_steps, widest_real),
        settled_at=Settled.at(count).stored,
        stale_rows=jnp.zeros((), jnp.int32),
    )


def step(
    rule: Callable[[int, jax.Array, Moments, jax.Array], Change],
    grads: Leaves,
    weights: list[jax.Array],
    state: S,
    rate: Scalar,
    ring: jax.Array,
    no_steps: np.ndarray,
) -> tuple[Tree, S]:
    """Returns the updates and the new state.

    Args:
        rule: One step, from a leaf's place, its weights, its moments and its gradient.
        grads: The gradients.
        weights: The weight of each.
        state: The state before the step.
        rate: The step's learning rate.
        ring: The ring with this step in each entry.
        no_steps: The entry that starts now.
    """
    skip = Skip.of(state)
    slots = backlog.slots(state)
    old_count = state.rate_state.count
    count = jnp.asarray(optax.safe_increment(old_count))
    since = as_dict(state.since)
    by_slot = [grads.of(getattr(state, slot)) for slot in slots]
    moments: list[Moments] = list(zip(*by_slot, strict=True))

    optimizer = "deferred_momentum" if isinstance(state, DeferredState) else "deferred_adam"
    link_order.check_rate(optimizer, grads, flips_sign=True)
    if isinstance(state, DeferredAdamState):
        link_order.check_rule(optimizer, grads)
    tables = {}
    for name, g, weight in zip(grads.names, grads, weights, strict=True):
        if is_sparse(g) and g.axis != 1:
            tables[name] = weight
    forgotten_calls.require_caught_up(list(grads), tables, since)

    def late_step(i: int, since: jax.Array, w: jax.Array, old: Moments, g: jax.Array) -> Change:
        """Takes the steps that some rows have missed, and then this one."""
        owed, old = backlog.settle(state, grads.names[i], since, widen(w), old)
        change, new = rule(i, widen(w) + owed, old, g)
        return owed + change, new

    def on_rows(i: int, block: map_rows.Block, carry: _Carry) -> tuple[jax.Array, _Carry]:
        at, g = block
        tables, stamps, stale = carry
        old_stamps = at.take(stamps)
        old = tuple(map(at.take, tables))
        change, new = late_step(i, old_stamps, weight_rows(weights[i], at), old, g)

        has_gradient = abs(g).sum(tuple(range(1, g.ndim))) != 0
        stale += meshes.count_true(has_gradient & (old_stamps != old_count))
        tables = jax.tree.map(lambda table, rows: skip.put(table, at, rows), tables, new)
        stamps = skip.put(stamps, at, backlog.stamp(old_stamps, count))
        return change, (tables, stamps, stale)

    changes = []
    stale = jnp.zeros((), jnp.int32)
    settled_at = Settled.at(count).stored  # Until some table turns out to leave rows behind.
    for i, (name, g, weight) in enumerate(zip(grads.names, grads, weights, strict=True)):
        old = moments[i]
        if name in since:
            g = stacked_tables.as_rows_of_state(name, g, since[name].ndim, _ADVICE)
        if is_sparse(g) and g.axis != 1:
            settled_at = state.settled_at
            view = view_of(g)
            g += only_ids(backlog.due(state, view.size), view, g.dtype)
            carry = old, since[name], stale
            change, carry = map_rows.visit(functools.partial(on_rows, i), g, old[0], carry)
            moments[i], since[name], stale = carry
        else:
            if jnp.ndim(weight):
                change, new = late_step(i, since[name], weight, old, dense(g, old[0]))
                stale += meshes.count_true(since[name] != old_count)
                since[name] = skip.keep(backlog.stamp(since[name], count), since[name])
            else:
                change, new = rule(i, widen(weight), old, widen(g))
            moments[i] = jax.tree.map(lambda x, y: skip.keep(x.astype(y.dtype), y), new, old)
        changes.append(change)

    # A gradient of `None` means no step. Rows that are behind cannot be spared it.
    for name in sorted(since.keys() - set(grads.names)):
        is_current = since[name] == old_count
        since[name] = skip.keep(jnp.where(is_current, count, since[name]), since[name])
        behind = meshes.count_true(~is_current)
        stale += behind
        settled_at = jnp.where(behind == 0, settled_at, state.settled_at)

    fields = CommonFields(
        rate_state=LearningRateState(count, jnp.array(rate, jnp.float32)),
        since=since or state.since,
        ring=ring.astype(state.ring.dtype)
        .at[count % backlog.RING]
        .set(no_steps.astype(state.ring.dtype)),
        settled_at=settled_at,
        stale_rows=state.stale_rows + jnp.minimum(stale, 2**31 - 1 - state.stale_rows),
    )._asdict()
    for k, slot in enumerate(slots):
        fields[slot] = grads.replace([own[k] for own in moments], getattr(state, slot))
    out = rounded(grads.replace(changes), grads.params, CountAndRows.of(old_count), rate)
    link_order.note_final(optimizer, Leaves(out))
    return addable(out), skip.handled(state._replace(**fields), *slots, "since")
