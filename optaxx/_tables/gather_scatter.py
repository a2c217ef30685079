"""Reading and writing rows by id. An id that is past the last row is padding.

Padding is never -1, which wraps around even under `mode="drop"`.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from optaxx._backends import accelerators, cpu, meshes
from optaxx._tables.kernels import library
from optaxx._tables.kernels.kernel import Kernel

PADDING = np.int32(2**31 - 1)
"""Padding in any table. A loop that does not name its table's size can serve many tables."""


def valid_ids(indices: ArrayLike | Sequence[object], size: int, name: str = "indices") -> jax.Array:
    """Returns int32 ids, with those outside `[0, size)` turned into padding."""
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(indices))
    traced |= jax.export.is_symbolic_dim(size)
    xp = jnp if traced else np  # NumPy, because JAX would wrap 64-bit ids.
    ids = xp.asarray(indices)
    if not ids.size:
        return jnp.zeros(ids.shape, jnp.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {ids.dtype}.")
    # The size may be symbolic, as in an export.
    last = jax.core.min_dim(size - 1, jnp.iinfo(ids.dtype).max)
    if ids.dtype == jnp.int32 and isinstance(last, int) and last >= 0:
        # One comparison does for both ends. With a few more, XLA would wake a thread to share them.
        valid = ids.view(np.uint32) <= np.uint32(last)
    else:
        valid = (ids >= 0) & (ids <= last)
    return jnp.asarray(xp.where(valid, ids.astype(np.int32), xp.asarray(size, np.int32)))


def padded(ids: jax.Array, size: int) -> jax.Array:
    """Returns valid ids, with `PADDING` for their padding."""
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
    """Returns the slices at `ids`, split as the ids and the columns are. Padding reads as zeros."""
    table = jnp.asarray(table)
    explicit = meshes.axes_of(table) or meshes.axes_of(ids)
    if axis == 0 and not explicit and accelerators.is_narrow(table):
        return accelerators.gather_rows(table, ids[..., None], mode="fill", fill_value=_zero(table))
    return look_up(table, ids, axis)


def put(table: jax.Array, ids: jax.Array, values: jax.Array, axis: int = 0) -> jax.Array:
    """Returns `table` with the slices at `ids` overwritten.

    The ids must be distinct and sorted, with any padding at the end.
    """
    table = jnp.asarray(table)
    ids, options = _scatter(table, ids, axis, merged=True)
    return table.at[_index(ids, axis)].set(_fitted(values, table, axis), **options)


def add(
    table: jax.Array, ids: jax.Array, values: jax.Array, axis: int, *, merged: bool
) -> jax.Array:
    """Returns `table` with `values` added at `ids`.

    With `merged`, those are as `put` wants them.
    """
    ids, options = _scatter(table, ids, axis, merged=merged)
    return table.at[_index(ids, axis)].add(_fitted(values, table, axis), **options)


def _take_once(table: jax.Array, ids: jax.Array) -> jax.Array:
    if not ids.size or not isinstance(table, jax.core.Tracer):
        return take(table, ids)
    return cpu.read_once(take(table, ids), never=ids.min() < 0)


def _take_natively(table: jax.Array, ids: jax.Array) -> jax.Array:
    flat_ids = ids.ravel()
    (rows,) = library.call("take", [_taken_shape(table, flat_ids)], table, flat_ids)
    return rows.reshape(_taken_shape(table, ids).shape)


def _taken_shape(table: jax.Array, ids: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*ids.shape, *table.shape[1:]), table.dtype)


def _put_rows(table: jax.Array, ids: jax.Array, values: jax.Array, *, depth: int = 1) -> jax.Array:
    return unflattened(put(flattened(table, depth), ids, values), table)


def _put_natively(
    table: jax.Array, ids: jax.Array, values: jax.Array, *, depth: int = 1
) -> jax.Array:
    values = jnp.broadcast_to(values.astype(table.dtype), (*ids.shape, *table.shape[depth:]))
    return library.call_in_place("put", table, ids, values, depth=depth)


take_rows = Kernel("take_rows", _take_once, _take_natively, _taken_shape, looks_up=True)
"""`take` on the first axis."""

put_rows = Kernel("put_rows", _put_rows, _put_natively, lambda table, *_, **options: table)
"""`put` on the first axis, or on the first `depth` axes of a stack."""


def _gather_natively(
    table: jax.Array, starts: jax.Array, mode: str | GatherScatterMode, fill_value: float | None
) -> jax.Array:
    ids = starts[..., 0].astype(jnp.int32)
    if GatherScatterMode.from_any(mode) != GatherScatterMode.FILL_OR_DROP:
        return _take_natively(table, ids.clip(0, len(table) - 1))
    is_row = (ids >= 0) & (ids < len(table))
    rows = _take_natively(table, ids)
    return jnp.where(is_row[..., None], rows, jnp.asarray(fill_value, table.dtype))


def _gathered_shape(table: jax.Array, starts: jax.Array, **_: object) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*starts.shape[:-1], table.shape[1]), table.dtype)


gather_rows = Kernel(
    "gather_rows", accelerators.gather_rows, _gather_natively, _gathered_shape, looks_up=True
)
"""A model's own lookup of whole rows of a matrix, which treats a bad id as its `mode` says."""


def counters(table: jax.Array, ndim: int = 1) -> jax.Array:
    """Returns int32 zeros that are shaped and sharded as the table's first `ndim` axes."""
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
    size = table.shape[axis]
    distinct = merged and size + ids.size < 2**31
    if distinct:  # Even the padding.
        ids = jnp.where(ids < size, ids, size + jnp.arange(ids.size, dtype=jnp.int32))
    return ids, _ScatterOptions(
        mode="drop",
        wrap_negative_indices=False,
        indices_are_sorted=merged,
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


# A stack of tables as one flat table, by merging the first `depth` axes.
#
# XLA mostly does that at no cost. But it cannot write in place through a reshape that is next to a
# native kernel, so a kernel that writes is given the stack as it is.


def can_flatten(stack: jax.Array, depth: int) -> bool:
    """Whether the first `depth` axes are known to merge without moving any data."""
    if depth == 1:
        return True
    has_hidden_splits = bool(meshes.mesh_of(stack).auto_axes)
    return not has_hidden_splits and not meshes.joined(meshes.spec_of(stack)[1:depth])


def flattened(stack: jax.Array, depth: int) -> jax.Array:
    """Returns the flat table."""
    if depth == 1:
        return stack
    spec = meshes.spec_of(stack)
    shape = math.prod(stack.shape[:depth]), *stack.shape[depth:]
    sharding = meshes.out_sharding([spec[0], *spec[depth:]], stack)
    return jax.lax.reshape(stack, shape, out_sharding=sharding)


def unflattened(table: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `flattened`."""
    if table.shape == like.shape:
        return table
    sharding = meshes.out_sharding(meshes.spec_of(like), like)
    return jax.lax.reshape(table, like.shape, out_sharding=sharding)
