"""Updates that take half-precision weights up or down at random, so that small steps count.

`optax.apply_updates` rounds to nearest, which drops any step under half a weight's last digit. So a
step of a tenth of that digit is turned into one of a whole digit, one time in ten, and otherwise
into zero. The noise comes from a count that the state has anyway.

Such an update is right on average. After a further factor it can therefore be rounded again.
"""

import functools
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optaxx._dtypes import distance, has_half, is_float8, is_half
from optaxx._precision.storage.precise_weights import Weight
from optaxx._precision.storage.rounding_noise import CountAndRows, RowIds, Seed
from optaxx._state import search
from optaxx._state.checks import link_order
from optaxx._state.classes import LearningRateState, RoundingState
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import Inner, Transformation, transformation
from optaxx._tables import map_rows
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, is_sparse
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, T, Tree


def rounded(updates: T, params: Tree, count: CountAndRows, factor: Scalar) -> T:
    """Returns the updates, with those of half-precision weights rounded.

    Two roundings in one chain need different noise, or the result would be biased. So the noise
    also depends on the first digits of `factor`, which is the rate or any other number.
    """
    if not has_half(params):
        return updates
    steps = Leaves(updates, params)
    stream = jax.lax.stop_gradient(jnp.asarray(factor, jnp.float32)).view(jnp.uint32) >> 15

    def seed(name: str, rows: RowIds | None) -> Seed:
        own_stream = jnp.uint32(zlib.crc32(name.encode())) + stream
        return count.seed(own_stream, rows or count.rows.get(name))

    moves = []
    for name, step, weight in zip(steps.names, steps, steps.weights("Rounding"), strict=True):
        if not is_half(weight) or is_float8(weight):
            moves.append(step)
            continue
        old = Weight(jnp.asarray(weight), None)
        if is_sparse(step):
            move, _ = follow_rows(step, old, functools.partial(seed, name), Skip())
        else:
            move = distance(old.moved_by(step, seed(name, None)).value, weight)
        link_order.note(move, link_order.known(step)._replace(is_rounded=True))
        moves.append(move)
    return steps.replace(moves)


def rounded_again(updates: T, params: Tree, inner_state: Tree, wrapper: str) -> T:
    """Like `rounded`, for a wrapper that has changed what its inner optimizer may have rounded."""
    for state, _ in search.find(inner_state, (LearningRateState, RoundingState)):
        own_number = float(zlib.crc32(wrapper.encode()))
        return rounded(updates, params, CountAndRows.of(state.count), own_number)
    return updates


def followed_by(optimizer: Inner, factor: Inner, name: str) -> Transformation:
    """Like `optax.chain`, for a link that only multiplies. It keeps the rounding unbiased."""

    def init(params: Tree) -> tuple[Tree, Tree]:
        return optimizer.init(params), factor.init(params)

    def update(
        updates: Tree, state: tuple[Tree, Tree], params: Tree = None, **extra: object
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        optimizer_state, factor_state = state
        out, new_optimizer_state = optimizer.update(updates, optimizer_state, params, **extra)
        # Given the weights, the link would refuse an update that has been rounded.
        out, new_factor_state = factor.update(out, factor_state, None, **extra)
        out = rounded_again(out, params, optimizer_state, name)
        return out, (new_optimizer_state, new_factor_state)

    return transformation(init, update)


def follow_rows(
    step: IndexedSlices, weight: Weight, seed: Callable[[RowIds], Seed | None], skip: Skip
) -> tuple[Leaf, jax.Array | None]:
    """Moves some rows of the precise weight. Returns the weight's update, and its new extra."""

    def on_rows(
        block: map_rows.Block, extra: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        at = block.rows
        old: Weight = jax.tree.map(at.take, Weight(weight.value, extra))
        new = old.moved_by(block.values, seed(RowIds.of(at, step.shape)))
        if extra is None or new.extra is None:
            return distance(new.value, old.value), None
        extra = skip.put(extra, at, new.extra)
        return distance(new.value, old.value), extra

    home = weight.value if weight.extra is None else weight.extra
    return map_rows.visit(on_rows, step, home, weight.extra)
