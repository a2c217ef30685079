"""Exact momentum at the cost of a batch."""

import functools

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, meshes, rows, visits
from optaxx._foundations.copies import weight_rows
from optaxx._foundations.dtypes import finite_part, like, wide_dtype, widen
from optaxx._foundations.leaves import Leaves, addable, by_path, entries, zeros
from optaxx._foundations.slices import IndexedSlices, dense, is_sparse
from optaxx._foundations.states import DeferredState, LearningRateState
from optaxx._foundations.transform import transformation
from optaxx._foundations.types import Scalar, Tree
from optaxx._foundations.verdict import Verdict
from optaxx._sparse import backlog


def deferred_momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    l2_decay: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Dense momentum's result, with an idle row's steps put off until it is next needed.

    ```
    G = g + l2_decay*weights
    v = momentum*v + G
    weights -= learning_rate*v             Nesterov: learning_rate*(G + momentum*v)
    ```

    Call `catch_up` on the batch's ids before the forward pass, and on everything before
    reading the weights. A row that was not caught up still gets all its steps, but its
    gradient was taken at old weights, which `metrics` counts as `stale_rows`.

    Leaves with a dense gradient, or one by columns, get ordinary momentum. This must be the
    last link of its chain.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate, in [0, 1].
        nesterov: Whether to look one step ahead.
        l2_decay: L2 regularisation, of every leaf.

    Raises:
        ValueError: If an argument is out of range, or `update` gets no parameters.

    Examples:
        >>> tx, w = deferred_momentum(1.0, 0.5), jnp.zeros(3)
        >>> state = tx.init(w)
        >>> for row in (2, 0):
        ...     updates, state = tx.update(IndexedSlices([row], [1.0], w.shape), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w, optaxx.catch_up(w, state)[0])
        [-1.  0. -1.] [-1.   0.  -1.5]
    """
    schedule = checks.schedule("learning_rate", learning_rate)
    momentum = checks.precise("momentum", momentum, at_least=0, at_most=1)
    l2_decay = checks.number("l2_decay", l2_decay, at_least=0)

    def init(params: Tree) -> DeferredState:
        leaves = Leaves(params)
        count, settled, stale = (jnp.zeros((), jnp.int32) for _ in range(3))
        pairs = zip(leaves.names, leaves.arrays(), strict=True)
        since = {name: rows.counters(w) for name, w in pairs if jnp.ndim(w)}
        dtype = jnp.finfo(jnp.result_type(jnp.float32, *map(wide_dtype, leaves))).dtype
        rate = LearningRateState(count, jnp.array(schedule(count), jnp.float32))
        ring = backlog.empty_ring(dtype)
        return DeferredState(rate, zeros(params), by_path(since), ring, settled, stale)

    def update(
        updates: Tree, state: DeferredState, params: Tree = None, **extra: object
    ) -> tuple[Tree, DeferredState]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        weights, trace = grads.weights("deferred_momentum"), grads.of(state.trace)
        before = state.rate_state.count
        count, rate = optax.safe_increment(before), schedule(before)

        def step(w: jax.Array, v: jax.Array, g: Scalar = 0) -> backlog.Pair:
            g = g + like(l2_decay, v) * finite_part(w)
            v = like(momentum, v) * v + g
            return -like(rate, v) * (g + like(momentum, v) * v if nesterov else v), v

        def late_step(since: jax.Array, w: jax.Array, v: jax.Array, g: jax.Array) -> backlog.Pair:
            owed, v = backlog.settle(state.ring, since, widen(w), v)
            change, v = step(widen(w) + owed, v, g)
            return owed + change, v

        def step_rows(
            w: jax.Array, block: visits.Block, carry: tuple[jax.Array, ...]
        ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            (at, g), (v, since, stale) = block, carry
            last = at.take(since)
            change, new = late_step(last, weight_rows(w, at), at.take(v), g)
            used = g.any(axis=tuple(range(1, g.ndim)))
            stale += _total(used & (last != before))
            since = verdict.put(since, at, backlog.stamp(last, count))
            return change, (verdict.put(v, at, new), since, stale)

        out, since = [], entries(state.since)
        stale, settled = jnp.zeros((), jnp.int32), count
        for i, (name, g, w, v) in enumerate(zip(grads.names, grads, weights, trace, strict=True)):
            if not jnp.ndim(v):
                change, new = step(widen(w), v, widen(g))
                trace[i] = verdict.keep(new.astype(v.dtype), v)
            elif is_sparse(g) and g.axis == 0:
                ids, settled = backlog.due(before, g.shape[0]), state.settled_at
                blank = jnp.zeros((len(ids), *g.shape[1:]), g.dtype)
                on_rows = functools.partial(step_rows, w)
                change, (trace[i], since[name], stale) = visits.visit(
                    on_rows, g + IndexedSlices(ids, blank, g.shape), v, (v, since[name], stale)
                )
            else:
                change, new = late_step(since[name], w, v, dense(g, v))
                trace[i] = verdict.keep(new.astype(v.dtype), v)
                since[name] = verdict.keep(backlog.stamp(since[name], count), since[name])
            out.append(change)
        for name in sorted(since.keys() - set(grads.names)):
            # A gradient of `None` means no step. Rows that are behind cannot be spared it.
            current = since[name] == before
            since[name] = verdict.keep(jnp.where(current, count, since[name]), since[name])
            behind = _total(~current)
            stale, settled = stale + behind, jnp.where(behind == 0, settled, state.settled_at)
        new_state = DeferredState(
            rate_state=LearningRateState(count, jnp.array(rate, jnp.float32)),
            trace=grads.replace(trace, state.trace),
            since=since or state.since,
            ring=backlog.advance(state.ring, count, step),
            settled_at=settled,
            stale_rows=state.stale_rows + jnp.minimum(stale, 2**31 - 1 - state.stale_rows),
        )
        return addable(grads.replace(out)), verdict.vouch(new_state, "trace", "since")

    return transformation(init, update)


def _total(flags: jax.Array) -> jax.Array:
    """How many are true. Inside `shard_map`, that is on all the devices that differ."""
    total = jnp.sum(flags, dtype=jnp.int32)
    return jax.lax.psum(total, tuple(axes)) if (axes := meshes.varying(total)) else total
