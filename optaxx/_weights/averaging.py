"""A moving average of the weights. `weight_average` says how it is stored."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_precise
from optaxx._backends import cpu, scheduling
from optaxx._dtypes import is_half
from optaxx._precision.storage import precise_weights, weight_average
from optaxx._precision.storage.precise_weights import Weight
from optaxx._precision.storage.rounding_noise import Seed
from optaxx._precision.storage.weight_average import Average, first_clock, ticked
from optaxx._state import search, steps
from optaxx._state.base import check_state
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import AverageState
from optaxx._state.hints import weight_rows
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables import map_rows
from optaxx._tables.indexed_slices import is_sparse
from optaxx._trees import masks, paths, stacked_tables
from optaxx._trees.leaves import Leaves, by_path, zeros
from optaxx._trees.masks import Mask
from optaxx._types import ByPath, Scalar, T, Tree

_ADVICE = "The average is right, but slow. Name it in the stacked= of average_weights."


def average_weights(
    inner: optax.GradientTransformation | optax.MultiSteps,
    decay: optax.ScalarOrSchedule,
    *,
    stacked: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an exponential moving average of the weights. Read it with `averaged_weights`.

    ```
    average = decay*average + (1 - decay)*weights        after each step
    ```

    It starts from the weights before the first step, and is kept in float32 or wider. It follows
    master weights, and leaves out skipped steps, whether those wrappers are inside it or outside.
    When a table's update is sparse by row, only those rows of the average are read and written,
    and the result is still exact. The updates of `inner` are not changed.

    A table that is looked up by column is averaged in full on every step.

    Args:
        inner: A whole optimizer.
        decay: In [0, 1], or a schedule of the number of steps already taken.
        stacked: The leaves whose first axis counts tables. Without it their average is the same,
            but a step reads and writes whole tables.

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
    stacked = masks.check("stacked", stacked)

    def decay_at(count: jax.Array | int) -> Scalar:
        value = decay(count) if callable(decay) else decay
        return check_precise("decay", value, at_least=0, at_most=1)

    decay_at(0)

    def init(params: Tree) -> AverageState:
        leaves = Leaves(params)

        def readings() -> ByPath:
            counters = stacked_tables.counters(leaves, stacked)
            return by_path(dict(zip(leaves.names, counters, strict=True)))

        state = AverageState(
            count=jnp.zeros((), jnp.int32),
            clock=first_clock(),
            average=zeros(params),
            seen_whole=readings(),
            seen_part=readings(),
            inner_state=checked.init(params),
        )
        check_order(state)
        if steps.has_a_partial_gate(state.inner_state):
            raise ValueError(
                "average_weights holds an overflow check that covers only some of the parameters. "
                "Put one check outside it."
            )
        return state

    def update(
        updates: Tree, state: AverageState, params: Tree = None, **extra: object
    ) -> tuple[Tree, AverageState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        leaves = Leaves(out, params)
        outside = Skip.of(state)
        inside = Skip(steps.Call(state.inner_state, inner_state).was_idle())
        skip = inside if outside.flag is None else outside
        seed = Seed(state.count, 0)

        def on_rows(
            weight: Weight, block: map_rows.Block, old: Average
        ) -> tuple[jax.Array, Average]:
            at = block.rows
            extra_rows = None if weight.extra is None else at.take(weight.extra)
            weight_now = Weight(weight_rows(weight.value, at), extra_rows).precise()
            rows = jax.tree.map(at.take, old).until(state.clock, weight_now, seed)
            new = jax.tree.map(lambda table, x: skip.put(table, at, x), old, rows)

            def after_the_average(move: jax.Array) -> jax.Array:
                """Unless the step waits for the average, XLA copies the weights for it."""
                return scheduling.after((state.count < 0) & (at.take(new.value) == 0), move)

            return cpu.on_one_cpu(after_the_average, lambda x: x, block.values), new

        leaves.of(state.average)  # Checks the shapes.
        values = leaves.weights("average_weights")
        extras = precise_weights.extras(state.inner_state)
        averages = weight_average.averages(state)
        moves = list(leaves)
        for i, (name, move) in enumerate(zip(leaves.names, leaves, strict=True)):
            weight = Weight(values[i], extras.get(name))
            old = averages[name]
            rows = stacked_tables.as_rows_of_state(name, move, old.whole.ndim, _ADVICE)
            if is_sparse(rows) and rows.axis != 1:
                visitor = functools.partial(on_rows, weight)
                moves[i], averages[name] = map_rows.visit(visitor, rows, old.value, old)
            else:
                new = old.until(state.clock, weight.precise(), seed)
                averages[name] = jax.tree.map(skip.keep, new, old)

        new_state = weight_average.with_averages(state, averages)._replace(
            count=inside.keep(optax.safe_increment(state.count), state.count),
            clock=inside.keep(ticked(state.clock, decay_at(state.count)), state.clock),
            inner_state=inner_state,
        )
        new_state = outside.handled(new_state, "average", "seen_whole", "seen_part")
        return leaves.replace(moves), new_state

    return transformation(init, update, "average_weights")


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
    check_state(opt_state)
    found = search.find(check_order(opt_state), AverageState)
    if not found:
        raise ValueError("opt_state has no average. Wrap the optimizer in average_weights.")
    weights = precise_weights.weights(params, opt_state)
    out = {name: w.precise() for name, w in weights.items() if is_half(w.value)}
    seen = set()
    for state, _ in found:
        paths.require_owners(paths.named(state.average), paths.named(params))
        for name, old in weight_average.averages(state).items():
            if name in seen:
                raise ValueError(f"opt_state has two averages of {name!r}. Pass a part of it.")
            seen.add(name)
            w = weights[name].precise()
            out[name] = jnp.where(jnp.isinf(w), w, old.until(state.clock, w).value)
    return paths.updated(params, out)
