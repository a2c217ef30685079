"""Reading and writing rows by id. An id equal to the row count is padding.

Padding is never -1, which wraps around even under `mode="drop"`.
"""

from collections.abc import Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike


def valid_ids(indices: ArrayLike | Sequence[object], size: int) -> jax.Array:
    """Returns int32 ids, with those outside `[0, size)` turned into padding."""
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(indices))
    xp = jnp if traced else np  # NumPy, because JAX would wrap 64-bit ids.
    ids = xp.asarray(indices)
    if not ids.size:
        return jnp.zeros(ids.shape, jnp.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, got {ids.dtype}.")
    valid = (ids >= 0) & (ids <= min(size - 1, jnp.iinfo(ids.dtype).max))
    return jnp.asarray(xp.where(valid, ids.astype(np.int32), np.int32(size)))


def unique(ids: jax.Array, size: int) -> jax.Array:
    """Returns valid ids sorted and without repeats, padded at the end."""
    if not ids.size:
        return ids
    ordered = jnp.sort(ids, stable=False)
    slot = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0)
    padding = jnp.full_like(ids, size, shape=(min(ids.size, size),))
    return padding.at[slot].set(ordered, mode="drop")


def merge(ids: jax.Array, slices: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the `unique` ids, and the sum of the slices of each."""
    if not ids.size:
        return ids, slices
    merged = unique(ids, size)
    # Sorting the ids alone and searching them is much faster than an argsort on CPU.
    segment = jnp.searchsorted(merged, ids, method="scan_unrolled")
    segment = jnp.where(ids < size, segment, len(merged))
    return merged, jax.ops.segment_sum(slices, segment, len(merged))


def take(table: jax.Array, ids: jax.Array, axis: int = 0) -> jax.Array:
    """The slices of `table` at `ids`; zeros for padding."""
    table = jnp.asarray(table)
    sharding = _explicit(table)
    zero = None if jnp.issubdtype(table.dtype, jax.dtypes.prng_key) else 0
    whole = sharding and sharding.update(spec=PartitionSpec())
    return table.at[_index(ids, axis)].get(mode="fill", fill_value=zero, out_sharding=whole)


def put(table: jax.Array, ids: jax.Array, values: jax.Array, axis: int = 0) -> jax.Array:
    """`table` with the slices at `ids`, as `unique` returns them, overwritten."""
    table = jnp.asarray(table)
    values = jnp.asarray(values, table.dtype)
    return table.at[_index(ids, axis)].set(values, mode="drop", out_sharding=_explicit(table))


def add(table: jax.Array, ids: jax.Array, values: jax.Array, axis: int) -> jax.Array:
    """`table` with `values` added to the slices at `ids`."""
    values = values.astype(table.dtype)
    return table.at[_index(ids, axis)].add(values, mode="drop", out_sharding=_explicit(table))


def replicate(x: jax.Array) -> jax.Array:
    """`x` with no explicit mesh axis in its type."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.reshard(x, PartitionSpec())
    sharding = _explicit(x)
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if sharding else x


def counters(table: jax.Array) -> jax.Array:
    """An int32 zero for each row, sharded as the rows are."""
    traced = isinstance(table, jax.core.Tracer)
    sharding = _explicit(table) if traced else getattr(table, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(table.shape[0], jnp.int32)
    sharding = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))
    if traced:
        return jnp.zeros(table.shape[0], jnp.int32, out_sharding=sharding)
    return jnp.zeros(table.shape[0], jnp.int32, device=sharding)


def _index(ids: jax.Array, axis: int) -> tuple[slice | jax.Array, ...]:
    return (*[slice(None)] * axis, ids)


def _explicit(x: jax.Array) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None
