"""Reading and writing rows by id. An id that is past the last row is padding.

Padding is never -1, which wraps around even under `mode="drop"`.
"""

from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from optaxx._backends import accelerators, cpu, meshes

PADDING = np.int32(2**31 - 1)
"""Padding in any table. A loop that does not name its table's size can serve many tables."""


def valid_ids(indices: ArrayLike | Sequence[object], size: int, name: str = "indices") -> jax.Array:
    """Returns int32 ids, with those outside `[0, size)` turned into padding."""
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(indices))
    xp = jnp if traced else np  # NumPy, because JAX would wrap 64-bit ids.
    ids = xp.asarray(indices)
    if not ids.size:
        return jnp.zeros(ids.shape, jnp.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {ids.dtype}.")
    valid = (ids >= 0) & (ids <= min(size - 1, jnp.iinfo(ids.dtype).max))
    return jnp.asarray(xp.where(valid, ids.astype(np.int32), np.int32(size)))


def padded(ids: jax.Array, size: int) -> jax.Array:
    """Valid ids, with `PADDING` for their padding."""
    return jnp.where(ids < size, ids, PADDING)


def look_up(table: jax.Array, ids: jax.Array, axis: int = 0) -> jax.Array:
    """Like `take`, for a model: always a plain gather."""
    spec = meshes.replaced(meshes.spec_of(table), axis, meshes.spec_of(ids))
    return table.at[_index(ids, axis)].get(
        mode="fill",
        fill_value=_zero(table),
        wrap_negative_indices=False,
        out_sharding=meshes.out_sharding(spec, table, ids),
    )


def take(table: jax.Array, ids: jax.Array, axis: int = 0) -> jax.Array:
    """The slices of `table` at `ids`, split as the ids and the columns are; zeros for padding."""
    table = jnp.asarray(table)
    explicit = meshes.axes_of(table) or meshes.axes_of(ids)
    if axis == 0 and not explicit and accelerators.is_narrow(table):
        return accelerators.gather_rows(table, ids[..., None], mode="fill", fill_value=_zero(table))
    return look_up(table, ids, axis)


def take_on_cpu(table: jax.Array, ids: jax.Array, axis: int) -> jax.Array:
    """`take` for a vector of ids whose padding is `PADDING`."""
    found = table.at[_index(ids, axis)].get(mode="clip", wrap_negative_indices=False)
    real = jax.lax.broadcast_in_dim(ids != PADDING, found.shape, (axis,))
    return jax.lax.select(real, found, jnp.zeros_like(found))


def put(table: jax.Array, ids: jax.Array, values: jax.Array, axis: int = 0) -> jax.Array:
    """`table` with the slices at `ids` overwritten.

    The ids must be distinct, and except on a lone CPU, sorted, with any padding at the end.
    """
    table = jnp.asarray(table)
    ids, options = _scatter(table, ids, axis, merged=True)
    return table.at[_index(ids, axis)].set(_fitted(values, table, axis), **options)


def add(
    table: jax.Array, ids: jax.Array, values: jax.Array, axis: int, *, merged: bool
) -> jax.Array:
    """`table` with `values` added at `ids`. With `merged`, those are as `put` wants them."""
    ids, options = _scatter(table, ids, axis, merged=merged)
    return table.at[_index(ids, axis)].add(_fitted(values, table, axis), **options)


def counters(table: jax.Array, ndim: int = 1) -> jax.Array:
    """Int32 zeros that are shaped and sharded as the table's first axes: by default, its rows."""
    shape = table.shape[:ndim]
    if jax.sharding.get_abstract_mesh().manual_axes:  # It must vary as the table does.
        return jnp.zeros_like(table, jnp.int32, shape)
    traced = isinstance(table, jax.core.Tracer)
    sharding = (
        meshes.out_sharding(meshes.spec_of(table), table)
        if traced
        else getattr(table, "sharding", None)
    )
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(shape, jnp.int32)
    sharding = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:ndim]))
    if traced:
        return jnp.zeros(shape, jnp.int32, out_sharding=sharding)
    return jnp.zeros(shape, jnp.int32, device=sharding)


class _ScatterOptions(TypedDict):
    mode: str
    wrap_negative_indices: bool
    indices_are_sorted: bool
    unique_indices: bool
    out_sharding: NamedSharding | None


def _scatter(
    table: jax.Array, ids: jax.Array, axis: int, *, merged: bool
) -> tuple[jax.Array, _ScatterOptions]:
    """Tells XLA all that is true of the ids, which spares a GPU its atomics and a TPU a sort."""
    cpu.warn_if_converted(table, ids)
    size = table.shape[axis]
    distinct = merged and size + ids.size < 2**31
    if distinct and not cpu.is_lone_device():  # Even the padding.
        ids = jnp.where(ids < size, ids, size + jnp.arange(ids.size, dtype=jnp.int32))
    return ids, _ScatterOptions(
        mode="drop",
        wrap_negative_indices=False,
        indices_are_sorted=merged and not cpu.is_lone_device(),
        unique_indices=distinct,
        out_sharding=meshes.out_sharding(meshes.spec_of(table), table),
    )


def _fitted(values: jax.Array, table: jax.Array, axis: int) -> jax.Array:
    """Values for a vector of ids, with the table's dtype, and their columns split as its are."""
    values = jnp.asarray(values, table.dtype)
    if meshes.axes_of(values):
        spec = meshes.replaced(meshes.spec_of(table), axis, [()])
        values = meshes.reshard(values, spec, meshes.mesh_of(values))
    return accelerators.finished(values)


def _index(ids: jax.Array, axis: int) -> tuple[slice | jax.Array, ...]:
    return (*[slice(None)] * axis, ids)


def _zero(table: jax.Array) -> int | None:
    return None if jnp.issubdtype(table.dtype, jax.dtypes.prng_key) else 0
