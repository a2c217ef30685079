"""Checking the lengths of jagged bags, and making them add up to the number of ids."""

from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._backends import meshes
from optaxx._tables import gather_scatter


def filled(
    ids: jax.Array, weights: jax.Array | None, lengths: jax.Array
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """Returns the same bags, in which any ids after the last are padding inside that one.

    On a mesh, the ids and their weights come back split over the devices.
    """
    mesh = meshes.mesh_of(lengths, ids)
    axes = meshes.axes_of(lengths) or meshes.axes_of(ids)
    extra = -ids.shape[0] % meshes.size(mesh, axes)
    count = ids.shape[0] + extra

    def spread(x: jax.Array) -> jax.Array:
        if extra:
            x = jnp.pad(meshes.replicate(x), (0, extra))
        return meshes.reshard(x, [axes], mesh)

    ends = _ends(meshes.replicate(lengths), ids.shape[0])
    is_spare = meshes.reshard(jnp.arange(count) >= ends[-1], [axes], mesh)
    ids = jnp.where(is_spare, gather_scatter.PADDING, spread(ids))
    weights = None if weights is None else spread(weights)
    full_lengths = jnp.diff(ends[:-1], prepend=0, append=count)
    return ids, weights, meshes.reshard(full_lengths, meshes.spec_of(lengths), mesh)


def any_in_each_bag(flags: jax.Array, lengths: jax.Array) -> jax.Array:
    """Returns whether any id of each bag is flagged."""
    ends = _ends(meshes.replicate(lengths), flags.shape[0])
    flags_before = jnp.pad(jnp.cumsum(meshes.replicate(flags), dtype=jnp.int32), (1, 0))
    found = jnp.diff(flags_before[ends], prepend=0) > 0
    return meshes.reshard(found, meshes.spec_of(lengths), meshes.mesh_of(lengths))


def check_lengths(lengths: ArrayLike, ids: jax.Array) -> jax.Array:
    """Returns the lengths as int32, none of which is negative or more than there are ids."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lengths))
    given = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if given.size and not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, got {given.dtype}.")
    if given.ndim != 1 or ids.ndim != 1:
        raise ValueError(
            f"With lengths, both ids and lengths must be flat, got shapes {ids.shape} and "
            f"{given.shape}."
        )
    if not traced and (given < 0).any():
        raise ValueError(f"lengths must not be negative, got {given.min()}.")
    can_be_compared = not traced and not jax.export.is_symbolic_dim(ids.shape[0])
    if can_be_compared and given.sum(dtype=float) > len(ids):
        total = given.sum(dtype=float)
        raise ValueError(
            f"lengths add up to {total:.0f}, but there are only {len(ids)} ids. If they are "
            "PyTorch's offsets, pass their differences."
        )
    wide = jnp.asarray(lengths).astype(int if given.dtype.kind == "i" else jnp.uint32)
    count = cast(int, ids.shape[0])  # Symbolic in an export.
    return wide.clip(0, count).astype(jnp.int32)


def _ends(lengths: jax.Array, count: int) -> jax.Array:
    """Returns where each bag ends. From the first that runs out of ids, that is at `count`."""
    ends = jnp.cumsum(lengths.astype(jnp.uint32))
    bag = jnp.arange(lengths.shape[0])
    # The sums after that one may have wrapped around.
    first = jnp.where(ends > count, bag, lengths.shape[0]).min()
    return jnp.where(bag < first, ends.astype(jnp.int32), count)
