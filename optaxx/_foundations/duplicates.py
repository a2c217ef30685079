"""Finding the repeats among valid ids.

Each function returns the distinct ids, padded at the end, and for each given id its place among
those. The place of padding is past the end.
"""

import jax
import jax.numpy as jnp
import numpy as np

Pair = tuple[jax.Array, jax.Array]

_SLOTS = 32  # For each id. More would mean fewer collisions, but more memory to clear.


def of_sorted(ordered: jax.Array, size: int) -> Pair:
    """For ids that are in order, which they stay."""
    place = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    distinct = _padding(ordered, size).at[place]
    distinct = distinct.set(
        ordered, mode="drop", indices_are_sorted=True, wrap_negative_indices=False
    )
    return distinct, jnp.where(ordered < size, place, len(distinct))


@jax.jit(static_argnums=1, inline=True)
def by_hashing(ids: jax.Array, size: int) -> Pair:
    """For ids in any order. On a CPU this is several times faster than a sort.

    Each id writes its position into a slot, and reads back the position that won. Equal ids
    read the same one, which leads them. A small table has a slot for every row. In a large one,
    ids that lose their slot to another id try again, with another hash.
    """
    n = len(ids)
    position, real = jnp.arange(n, dtype=jnp.int32), ids < size
    bits = min((_SLOTS * n).bit_length(), 30)
    if size <= 2**bits:
        leader = _get(_set(jnp.zeros(size, jnp.int32), ids, position), ids)
    else:

        def attempt(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            winners, leader, factor = carry
            slot = ((ids.astype(jnp.uint32) * factor) >> (32 - bits)).astype(jnp.int32)
            winners = _set(winners, jnp.where(leader < 0, slot, 2**bits), position)
            winner = _get(winners, slot)
            leader = jnp.where((leader < 0) & (_get(ids, winner) == ids), winner, leader)
            return winners, leader, factor * _GOLDEN

        start = (
            jnp.zeros_like(ids, shape=2**bits),
            jnp.where(real, -1, position),
            jnp.uint32(_GOLDEN),
        )
        leader = jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), attempt, start)[1]
    leads = real & (leader == position)
    place = jnp.where(leads, jnp.cumsum(leads, dtype=jnp.int32) - 1, n)
    distinct = _set(_padding(ids, size), place, ids)
    return distinct, jnp.where(real, _get(place, leader), len(distinct))


_GOLDEN = np.uint32(0x9E3779B1)  # Knuth's multiplier, near 2**32 over the golden ratio.


def _padding(ids: jax.Array, size: int) -> jax.Array:
    return jnp.full_like(ids, size, shape=(min(ids.size, size),))


def _get(x: jax.Array, at: jax.Array) -> jax.Array:
    return x.at[at].get(mode="clip", wrap_negative_indices=False)


def _set(x: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[at].set(values, mode="drop", wrap_negative_indices=False)
