"""Forms that keep a GPU or a TPU from copying a table, and its replicas from drifting apart."""

import functools
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax.lax import GatherDimensionNumbers, GatherScatterMode
from jax.sharding import AbstractMesh

from optaxx._backends import meshes
from optaxx._types import T

_NARROW = 64


def is_narrow(table: jax.Array) -> bool:
    """Whether a TPU needs `gather_rows` for this table."""
    narrow = (
        table.ndim == 2
        and not jax.export.is_symbolic_dim(table.shape[1])
        and 1 < table.shape[1] < _NARROW
    )
    return narrow and isinstance(table, jax.core.Tracer)


def is_copied_in_loops(table: jax.Array, mesh: AbstractMesh) -> bool:
    """Whether a loop that writes rows of this table would copy it, whatever its layout."""
    device = mesh.abstract_device
    return is_narrow(table) and device is not None and device.device_kind.startswith("TPU")


@functools.partial(jax.jit, static_argnames=("mode", "fill_value"))
def gather_rows(
    table: jax.Array, starts: jax.Array, mode: str | GatherScatterMode, fill_value: float | None
) -> jax.Array:
    """Returns the rows at `starts`, whose last axis has length 1, as `lax.gather` gives them.

    For a plain gather of rows with fewer than about 60 entries, a TPU wants the table column by
    column, and for a scatter it wants it row by row. A step that does both copies the table
    between the two. A gather that also names its first column takes it row by row.
    """

    def gather(starts: jax.Array) -> jax.Array:
        axes = GatherDimensionNumbers((starts.ndim - 1,), (0,), tuple(range(starts.shape[-1])))
        sizes = 1, table.shape[1]
        return jax.lax.gather(table, starts, axes, sizes, mode=mode, fill_value=fill_value)

    def with_column(starts: jax.Array) -> jax.Array:
        return gather(jnp.concatenate([starts, jnp.zeros_like(starts)], axis=-1))

    if not is_narrow(table):
        return gather(starts)
    return jax.lax.platform_dependent(starts, tpu=with_column, default=gather)


@functools.partial(jax.jit, inline=True)
def finished(rows: jax.Array) -> jax.Array:
    """Returns `rows`, computed in full before they are written to a table.

    XLA would otherwise read their sources inside the scatter. If one of those is a table that
    is written too, it then has to be copied first.
    """
    return jax.lax.platform_dependent(rows, cpu=lambda x: x, default=jax.lax.optimization_barrier)


def alike_on_each(ordered: Callable[..., T], plain: Callable[..., T], *arrays: jax.Array) -> T:
    """Calls `ordered` on a mesh of GPUs, and `plain` anywhere else.

    A GPU's scatter adds the terms of a repeated id in any order, and so rounds differently on each
    device. Nothing would bring the copies of a replicated table back together. So `ordered` must
    add no two floats by a scatter.
    """
    mesh = meshes.mesh_of(*arrays)
    is_static = not any(jax.export.is_symbolic_dim(x.size) for x in arrays)
    if mesh.empty or mesh.size == 1 or not is_static:
        return plain(*arrays)
    return jax.lax.platform_dependent(*arrays, cuda=ordered, rocm=ordered, default=plain)
