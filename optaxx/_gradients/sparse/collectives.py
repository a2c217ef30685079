"""Slices inside `shard_map` and `pmap`, where each device has its own."""

from __future__ import annotations

from collections.abc import Hashable

import jax

from optaxx._backends import meshes
from optaxx._dtypes import widen
from optaxx._gradients.sparse import rearranging
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, is_sparse, map_arrays
from optaxx._trees.leaves import Leaves
from optaxx._types import Shape, T


def pmean(grads: T, axis_name: Hashable) -> T:
    """Like `jax.lax.pmean`, for gradients of which some are `IndexedSlices`.

    Every device gets the slices of all, divided by their number, so nothing of a table's size is
    made or sent. The mean is taken in float32 or wider, where a float16 sum cannot overflow.

    Args:
        grads: A tree of gradients. Leaves that are not floats stay as they are.
        axis_name: The name of a mapped axis, or a tuple of such names.

    Returns:
        The mean over the devices, in float32 or wider.

    Examples:
        >>> def mean(row):
        ...     return pmean(optaxx.IndexedSlices(row, 1.0, (3,)), "data").to_dense()
        >>> print(jax.vmap(mean, axis_name="data")(jnp.array([0, 2]))[0])
        [0.5 0.  0.5]
    """

    def mean(x: Leaf) -> Leaf:
        if is_sparse(x):
            return summed(x, axis_name) / jax.lax.axis_size(axis_name)
        return jax.lax.pmean(widen(x), axis_name)

    leaves = Leaves(grads)
    return leaves.replace(map(mean, leaves))


def summed(x: IndexedSlices, axes: Hashable) -> IndexedSlices:
    """Returns the sum over devices, on each of them: their slices, stacked."""
    names = axes if isinstance(axes, tuple) else (axes,)
    mapped = set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)  # Or else `vmap`'s.
    to = "invarying" if mapped else "varying"
    return map_arrays(lambda array: jax.lax.all_gather(array, axes, to=to), x)


def placed(x: IndexedSlices, spec: meshes.Spec, shape: Shape) -> IndexedSlices:
    """Turns slices of one device's part of a table into slices of the whole, to be stacked."""
    if any(spec):
        corner = []
        for axes, length in zip(spec, x.shape, strict=True):
            corner.append(jax.lax.axis_index(axes) * length if axes else 0)
        x = rearranging.placed(x, corner, shape)
    return map_arrays(lambda array: array[None], x)
