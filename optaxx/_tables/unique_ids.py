"""Finding the repeats among valid ids."""

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from optaxx._backends import accelerators

Repeats = tuple[jax.Array, jax.Array]
"""The distinct ids, with padding, and the place of each id among those.

The place of padding is past the end.
"""

_GOLDEN = np.uint32(0x9E3779B1)  # Knuth's multiplier, near 2**32 over the golden ratio.


def of_sorted(ordered: jax.Array, size: int) -> Repeats:
    """Finds the repeats among ids that are in order, which they stay."""
    place = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0, dtype=jnp.int32)
    distinct = jnp.full_like(ordered, size, shape=(jax.core.min_dim(ordered.size, size),)).at[place]
    distinct = distinct.set(
        ordered, mode="drop", indices_are_sorted=True, wrap_negative_indices=False
    )
    return distinct, jnp.where(ordered < size, place, distinct.shape[0])


def by_sorting(ids: jax.Array, size: int) -> Repeats:
    """Finds the repeats among ids in any order. The distinct ones come out sorted."""
    ordered, order = _sorted(ids)
    distinct, place = of_sorted(ordered, size)
    return distinct, place.at[order].set(place, mode="drop", wrap_negative_indices=False)


def summed(ids: jax.Array, slices: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct ids of `by_sorting`, and the sum of the slices of each."""
    ordered, order = _sorted(ids)
    distinct, place = of_sorted(ordered, size)
    slices = slices.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return distinct, sums_of_runs(slices, place, distinct.shape[0])


def sums_of_runs(values: jax.Array, place: jax.Array, count: int) -> jax.Array:
    """Does what `segment_sum` does for sorted places, with the same result on every device."""
    return accelerators.alike_on_each(
        lambda values, place: _sums_by_doubling(values, place, count),
        lambda values, place: jax.ops.segment_sum(values, place, count, indices_are_sorted=True),
        values,
        place,
    )


def _sums_by_doubling(values: jax.Array, place: jax.Array, count: int) -> jax.Array:
    """In each round, an entry takes in the one that is twice as far ahead, if that is in its run.

        a b c | d   ->   a+b b+c c | d   ->   a+b+c b+c c | d

    The first entry of each run ends up with its sum.
    """
    position = jnp.arange(len(place), dtype=jnp.int32)

    def take(x: jax.Array, at: jax.Array, fill: int) -> jax.Array:
        return x.at[at].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    def double(power: jax.Array, sums: jax.Array) -> jax.Array:
        ahead = position + jnp.asarray(1 << power, jnp.int32)
        ahead = jnp.where(take(place, ahead, -1) == place, ahead, len(place))
        return sums + take(sums, ahead, 0)

    if not len(place):
        return jax.ops.segment_sum(values, place, count)
    # Inside `shard_map`, the first round may change the type, which a loop does not allow.
    sums = double(jnp.int32(0), values)
    sums = jax.lax.fori_loop(1, (len(place) - 1).bit_length(), double, sums)
    return take(sums, jax.ops.segment_min(position, place, count, indices_are_sorted=True), 0)


def scrambled(ids: jax.Array) -> jax.Array:
    """Returns a different uint32 for each id, which spreads any run of ids evenly."""
    return ids.astype(jnp.uint32) * _GOLDEN


def _sorted(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32))
