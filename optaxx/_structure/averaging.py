"""A moving average of the weights.

A row's average is brought up to date only when the row is about to move. The row has had the same
weights since it last moved, so `n` steps of the average come to one step with the product of their
decays:

    average = weights + (decay_1 * ... * decay_n) * (average - weights)

A clock holds the sum of `-log(decay)` over all steps, and each row notes the clock's reading when
it is brought up to date. The product is `exp(then - now)`. The clock is two integers, a whole
number and a fraction, since a float would lose the small differences in a long run.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_precise
from optaxx._backends import cpu
from optaxx._dtypes import finite_part, is_half
from optaxx._hints.derived_weights import weight_rows
from optaxx._hints.skipped_step import Skip
from optaxx._state import search
from optaxx._state.classes import AverageState, SkipState, SpikeState
from optaxx._state.order_check import check_order
from optaxx._state.traits import Does
from optaxx._state.wrapping import as_inner, transformation
from optaxx._storage import precise_weights
from optaxx._storage.precise_weights import Weight
from optaxx._tables import gather_scatter, map_rows
from optaxx._tables.indexed_slices import is_sparse
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, by_path, entries, zeros
from optaxx._types import Scalar, T, Tree

_BITS = 30  # Of the clock's fraction.
_LONG = 32  # After this many on the clock, nothing is left of an average.


def average_weights(
    inner: optax.GradientTransformation | optax.MultiSteps, decay: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Keeps an exponential moving average of the weights. Read it with `averaged_weights`.

    ```
    average = decay*average + (1 - decay)*weights        after each step
    ```

    It starts from the weights before the first step, and is kept in float32 or wider. It follows
    master weights, and leaves out skipped steps, whether those wrappers are inside it or outside.
    When a table's update is sparse by row, only those rows of the average are read and written,
    and the result is still exact. The updates of `inner` are not changed.

    Args:
        inner: A whole optimizer.
        decay: In [0, 1], or a schedule of the number of steps already taken.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `decay` is out of range, or in `init` if `inner` holds a deferred optimizer
            or accumulation.

    Examples:
        >>> tx, w = average_weights(optax.sgd(1.0), 0.75), jnp.zeros(1)
        >>> updates, state = tx.update(jnp.array([-4.0]), tx.init(w), w)
        >>> w = optax.apply_updates(w, updates)
        >>> print(w, averaged_weights(w, state))
        [4.] [1.]
    """
    checked = as_inner("inner", inner)

    def decay_at(count: jax.Array | int) -> Scalar:
        value = decay(count) if callable(decay) else decay
        return check_precise("decay", value, at_least=0, at_most=1)

    decay_at(0)

    def init(params: Tree) -> AverageState:
        leaves = Leaves(params)
        weights = dict(zip(leaves.names, map(jnp.asarray, leaves.arrays()), strict=True))
        wholes, parts = (
            by_path({k: gather_scatter.counters(w) for k, w in weights.items()}) for _ in "ab"
        )
        # Every row was last averaged long ago, so its average is its weight, even if loaded later.
        count, clock = jnp.zeros((), jnp.int32), jnp.array([_LONG, 0], jnp.int32)
        state = AverageState(count, clock, zeros(params), wholes, parts, checked.init(params))
        _skip_inside(state.inner_state)
        return check_order(state)

    def update(
        updates: Tree, state: AverageState, params: Tree = None, **extra: object
    ) -> tuple[Tree, AverageState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        steps, outside = Leaves(out, params), Skip.of(state)
        inside, extras = _skip_inside(inner_state), precise_weights.extras(state.inner_state)
        skip = inside if outside.flag is None else outside

        def on_rows(
            weight: Weight, block: map_rows.Block, old: _Average
        ) -> tuple[jax.Array, _Average]:
            at = block.rows
            rest = None if weight.extra is None else at.take(weight.extra)
            weights = Weight(weight_rows(weight.value, at), rest).precise()
            new = jax.tree.map(at.take, old).until(state.clock, weights)
            new = jax.tree.map(lambda x, y: skip.put(x, at, y), old, new)

            def afterwards(step: jax.Array) -> jax.Array:
                """Unless the step waits for the average, XLA copies the weights for it."""
                return jnp.where((state.count < 0) & (at.take(new.value) == 0), 0, step)

            return cpu.on_one_cpu(afterwards, lambda x: x, block.values), new

        averages, wholes, parts = steps.of(state.average), *map(entries, state[3:5])
        values = steps.weights("average_weights")
        moves = list(steps)
        for i, (name, step) in enumerate(zip(steps.names, steps, strict=True)):
            weight = Weight(values[i], extras.get(name))
            old = _Average(averages[i], wholes[name], parts[name])
            if is_sparse(step) and step.axis == 0:
                moves[i], new = map_rows.visit(
                    functools.partial(on_rows, weight), step, old.value, old
                )
            else:
                new = jax.tree.map(skip.keep, old.until(state.clock, weight.precise()), old)
            averages[i], wholes[name], parts[name] = new
        new_state = AverageState(
            count=inside.keep(optax.safe_increment(state.count), state.count),
            clock=inside.keep(_ticked(state.clock, decay_at(state.count)), state.clock),
            average=steps.replace(averages, state.average),
            seen_whole=wholes or state.seen_whole,
            seen_part=parts or state.seen_part,
            inner_state=inner_state,
        )
        return steps.replace(moves), outside.handled(
            new_state, "average", "seen_whole", "seen_part"
        )

    return transformation(init, update)


def averaged_weights(params: T, opt_state: Tree) -> T:
    """The average that `average_weights` keeps. This reads every row, and changes no state.

    Args:
        params: The current parameters.
        opt_state: The state of the whole optimizer.

    Returns:
        A tree like `params`, in float32 or wider. A leaf that is not averaged has its weights.

    Raises:
        ValueError: If the optimizer keeps no average, or one of other parameters.

    Examples:
        >>> tx, w = average_weights(optaxx.adam(), 0.999), jnp.ones(2, jnp.bfloat16)
        >>> averaged_weights(w, tx.init(w))
        Array([1., 1.], dtype=float32)
    """
    if not (found := search.find(check_order(opt_state), AverageState)):
        raise ValueError("opt_state has no average. Wrap the optimizer in average_weights.")
    weights = precise_weights.weights(params, opt_state)
    out = {name: w.precise() for name, w in weights.items() if is_half(w.value)}
    seen = set()
    for state, _ in found:
        paths.require_owners(averages := paths.named(state.average), paths.named(params))
        for name, value in averages.items():
            if name in seen:
                raise ValueError(f"opt_state has two averages of {name!r}. Pass a part of it.")
            seen.add(name)
            old = _Average(value, entries(state.seen_whole)[name], entries(state.seen_part)[name])
            w = weights[name].precise()
            out[name] = jnp.where(jnp.isinf(w), w, old.until(state.clock, w).value)
    return paths.updated(params, out)


class _Average(NamedTuple):
    """The average of some rows, and the clock's reading when each was last up to date."""

    value: jax.Array
    whole: jax.Array
    part: jax.Array

    def until(self, clock: jax.Array, weights: jax.Array) -> "_Average":
        """Brought up to date, if the rows have had these weights since."""
        whole, part = clock[0] - self.whole, clock[1] - self.part
        borrow = part < 0
        real = jnp.finfo(self.value.dtype).dtype
        time = (whole - borrow).astype(real) + (part + (borrow << _BITS)).astype(real) / 2**_BITS
        share = jnp.where(time < _LONG, -jnp.expm1(-time), 1)
        share = jnp.expand_dims(share, tuple(range(share.ndim, weights.ndim)))
        value = self.value + share * (finite_part(weights) - self.value)
        # No part is negative. Readings that depend on the old ones can overwrite them in place.
        now = (jnp.where(self.part < 0, old, new) for old, new in zip(self[1:], clock, strict=True))
        return _Average(value.astype(self.value.dtype), *now)


def _ticked(clock: jax.Array, decay: Scalar) -> jax.Array:
    if isinstance(decay, jax.Array):
        time = jnp.clip(-jnp.log(decay), 0, _LONG)
    else:
        time = min(-math.log(decay), _LONG) if decay else _LONG
    whole, part = (jnp.round(x).astype(jnp.int32) for x in (time // 1, time % 1 * 2**_BITS))
    part += clock[1]
    return jnp.stack([clock[0] + whole + (part >> _BITS), part % 2**_BITS])


def _skip_inside(inner_state: Tree) -> Skip:
    """Whether a check inside has skipped the step that gave this state."""
    found = search.find(inner_state, (SkipState, SpikeState))
    if any(search.traits_of(x).does & Does.COVERS_SOME for f in found for x in f.around()):
        raise ValueError(
            "average_weights holds an overflow check that covers only some of the parameters. "
            "Put one check outside it."
        )
    return Skip(jnp.stack([f.state.skipped for f in found]).any() if found else None)
