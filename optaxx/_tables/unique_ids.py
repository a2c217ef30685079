"""Finding the repeats among valid ids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._tables.gather_scatter import PADDING

Repeats = tuple[jax.Array, jax.Array]
"""The distinct ids, with padding, and the place of each id among those.

The place of padding is past the end.
"""

# Slots for each id. More would mean fewer collisions, but more memory to clear.
_DIRECT_SLOTS, _HASHED_SLOTS = 32, 6
_LINES = 32  # `numbered` does this many multiplications a flag, to shorten its `cumsum` as much.
_GOLDEN = np.uint32(0x9E3779B1)  # Knuth's multiplier, near 2**32 over the golden ratio.


def of_sorted(ordered: jax.Array, size: int) -> Repeats:
    """For ids that are in order, which they stay."""
    place = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    distinct = jnp.full_like(ordered, size, shape=(min(ordered.size, size),)).at[place]
    distinct = distinct.set(
        ordered, mode="drop", indices_are_sorted=True, wrap_negative_indices=False
    )
    return distinct, jnp.where(ordered < size, place, len(distinct))


def by_sorting(ids: jax.Array, size: int) -> Repeats:
    """For ids in any order. The distinct ones come out sorted."""
    ordered, order = _sorted(ids)
    distinct, place = of_sorted(ordered, size)
    return distinct, _set(place, order, place)


def summed(ids: jax.Array, slices: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The distinct ids of `by_sorting`, and the sum of the slices of each."""
    ordered, order = _sorted(ids)
    distinct, place = of_sorted(ordered, size)
    slices = slices.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return distinct, jax.ops.segment_sum(slices, place, len(distinct), indices_are_sorted=True)


def scrambled(ids: jax.Array) -> jax.Array:
    """A different uint32 for each id, which spreads any run of ids evenly."""
    return ids.astype(jnp.uint32) * _GOLDEN


def by_hashing(ids: jax.Array, size: int) -> Repeats:
    """For ids in any order. On a CPU this is much faster than a sort.

    Padding must be `PADDING`, and comes out anywhere among the distinct ids. The table's size
    only chooses a power of two, so many tables share one trace, and XLA compiles each loop once.
    """
    if len(ids) == 1:  # XLA would read one row as a slice, wherever it is used, and copy the table.
        return jnp.pad(ids, (0, 1), constant_values=PADDING), jnp.where(ids == PADDING, ids, 0)
    bits = max((size - 1).bit_length(), 1)
    if 2**bits <= len(ids):
        return _set(jnp.full_like(ids, PADDING, shape=2**bits), ids, ids), ids
    if 2**bits <= _DIRECT_SLOTS * len(ids):
        return _by_leader(ids, bits, np.uint32(2 ** (32 - bits)))  # Each id is its own slot.
    return _by_leader(ids, min((_HASHED_SLOTS * len(ids)).bit_length(), 30), _GOLDEN)


@functools.partial(jax.jit, static_argnames="bits")
def _by_leader(ids: jax.Array, bits: int, factor: np.uint32) -> Repeats:
    """Of equal ids, one is the leader and stays where it is. The others become padding.

    Each id writes its position into a slot, and reads back the position that won. Ids that lose
    their slot to another id try again, with another hash. `[7, 3, 7]` may give `[PADDING, 3, 7]`,
    and the places `[2, 1, 2]`.
    """
    position = jnp.arange(len(ids), dtype=jnp.int32)

    def attempt(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        winners, ids, leader, factor = carry
        waits = (leader < 0) & (ids != PADDING)
        slot = ((ids.astype(jnp.uint32) * factor) >> (32 - bits)).astype(jnp.int32)
        winners = _set(winners, jnp.where(waits, slot, PADDING), position)
        winner = _get(winners, slot)
        leader = jnp.where(waits & (_get(ids, winner) == ids), winner, leader)
        follows = (leader >= 0) & (leader != position)
        return winners, jnp.where(follows, PADDING, ids), leader, factor * _GOLDEN

    def unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
        return ((carry[2] < 0) & (carry[1] != PADDING)).any()

    start = jnp.zeros_like(ids, shape=2**bits), ids, jnp.full_like(ids, -1), jnp.asarray(factor)
    _, distinct, leader, _ = jax.lax.while_loop(unfinished, attempt, start)
    return distinct, jnp.where(leader < 0, PADDING, leader)


def numbered(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A different number from 0 up for each true flag, `PADDING` for the others, and their count.

    On a CPU, a matrix product sums short runs much faster than `cumsum` does.
    """
    grid = jnp.pad(flags, (0, -len(flags) % _LINES)).astype(jnp.float32).reshape(_LINES, -1)
    so_far = (np.tri(_LINES, dtype=np.float32) @ grid).astype(jnp.int32)
    ends = jnp.cumsum(so_far[-1], dtype=jnp.int32)
    numbers = (ends[None] - so_far).ravel()[: len(flags)]
    return jnp.where(flags, numbers, PADDING), ends[-1]


def _sorted(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32))


def _get(x: jax.Array, at: jax.Array) -> jax.Array:
    return x.at[at].get(mode="clip", wrap_negative_indices=False)


def _set(x: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[at].set(values, mode="drop", wrap_negative_indices=False)
