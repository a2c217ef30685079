"""Finding the repeats among valid ids."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

Repeats = tuple[jax.Array, jax.Array]
"""The distinct ids, padded at the end, and the place of each id among those.

The place of padding is past the end.
"""

# Slots for each id. More would mean fewer collisions, but more memory to clear.
_DIRECT_SLOTS, _HASHED_SLOTS = 32, 6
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


def by_hashing(ids: Sequence[jax.Array], sizes: Sequence[int]) -> list[Repeats]:
    """For the ids of several tables, in any order. On a CPU this is much faster than a sort.

    The tables are taken as one long one, so that the program does not grow with their number.
    """
    total = sum(sizes)
    if total >= 2**31:
        return [by_hashing([x], [size])[0] for x, size in zip(ids, sizes, strict=True)]
    first_rows = itertools.accumulate(sizes, initial=0)
    tables = zip(ids, sizes, first_rows, strict=False)
    joined = jnp.concatenate([jnp.where(x < size, x + first, total) for x, size, first in tables])
    n, real, leader = len(joined), joined < total, _leaders(joined, total)
    leads = real & (leader == jnp.arange(n))

    # Each table's distinct ids go at the start of its own stretch of one array.
    lengths = np.array([len(x) for x in ids])
    starts, seen = np.cumsum(lengths) - lengths, jnp.cumsum(leads, dtype=jnp.int32)
    table = sum(jnp.arange(n) >= start for start in starts[1:].tolist())
    earlier = seen[starts] - leads[starts]
    place = seen - 1 - earlier[table]
    stretch = jnp.where(leads, place + jnp.asarray(starts)[table], n)
    distinct = _set(jnp.full_like(joined, 2**31 - 1), stretch, jnp.concatenate(ids))
    place = jnp.where(real, _get(place, leader), n)
    return [
        (
            jnp.minimum(distinct[start : start + min(length, size)], size),
            place[start : start + length],
        )
        for start, length, size in zip(starts.tolist(), lengths.tolist(), sizes, strict=True)
    ]


def _leaders(ids: jax.Array, size: int) -> jax.Array:
    """For each id, the position of one that equals it, and the same for all that do.

    Each id writes its position into a slot, and reads back the position that won. A small table
    has a slot for every row. In a large one, ids that lose their slot to another id try again,
    with another hash.
    """
    position = jnp.arange(len(ids), dtype=jnp.int32)
    if size <= _DIRECT_SLOTS * len(ids):
        return _get(_set(jnp.zeros_like(ids, shape=size), ids, position), ids)
    bits = min((_HASHED_SLOTS * len(ids)).bit_length(), 30)

    def attempt(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        winners, leader, factor = carry
        slot = ((ids.astype(jnp.uint32) * factor) >> (32 - bits)).astype(jnp.int32)
        slot = jnp.where(leader < 0, slot, 2**bits)
        winners = _set(winners, slot, position)
        winner = _get(winners, slot)
        leader = jnp.where((leader < 0) & (_get(ids, winner) == ids), winner, leader)
        return winners, leader, factor * _GOLDEN

    unled = jnp.where(ids < size, -1, position)
    start = jnp.zeros_like(ids, shape=2**bits), unled, jnp.uint32(_GOLDEN)
    return jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), attempt, start)[1]


def _sorted(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32))


def _get(x: jax.Array, at: jax.Array) -> jax.Array:
    return x.at[at].get(mode="clip", wrap_negative_indices=False)


def _set(x: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[at].set(values, mode="drop", wrap_negative_indices=False)
