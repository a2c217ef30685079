"""Leaves whose first axis counts layers, as under `scan`."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import abs_square, shape_of, widen
from optaxx._tables import gather_scatter, unique_ids
from optaxx._tables.arithmetic import in_order, map_values, scaled, scaled_by_row, squares_by_row
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, ids_of, is_sparse, view_of
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask

_FLATTENED = contextvars.ContextVar[Collection[str]]("flattened stacks", default=())


def selected(leaves: Leaves, stacked: Mask) -> list[bool]:
    """Whether each leaf is stacked. Unlike other masks, `None` selects nothing."""
    flags = [False for _ in leaves] if stacked is None else leaves.selected(stacked, "stacked")
    for name, x, flag in zip(leaves.names, leaves, flags, strict=True):
        if flag and not shape_of(x):
            raise ValueError(f"stacked selects {name!r}, which has no axis to count layers.")
        if flag and is_flattened(name):
            raise ValueError(
                f"stacked selects {name!r}, but inside lazy the rows of all its tables are in one "
                "block. Move the transformation that has this argument outside lazy."
            )
    return flags


def is_flattened(name: str) -> bool:
    """Whether `lazy` has made one block of the rows of all this leaf's tables."""
    return name in _FLATTENED.get()


@contextlib.contextmanager
def without_layers(names: Collection[str]) -> Iterator[None]:
    """In this block, the first axis of these leaves does not count layers, so `selected` raises."""
    token = _FLATTENED.set(names)
    try:
        yield
    finally:
        _FLATTENED.reset(token)


def require_whole(x: jax.Array) -> jax.Array:
    """Raises inside `shard_map` if the leaf is split, since nothing says along which axis."""
    if meshes.shard_axes(x):
        raise ValueError(
            "Inside shard_map, a stacked leaf may be split within its layers or between them, so "
            "a sum over one layer cannot be taken. Update it outside shard_map."
        )
    return x


def sums_of_squares(x: Leaf) -> jax.Array:
    """Returns the squared norm of each layer."""
    if is_sparse(x) and view_of(x).depth > 1:
        merged = in_order(x)
        squares = require_whole(meshes.replicate(squares_by_row(merged)))
        return unique_ids.sums_of_runs(squares, _layer_of_each_row(merged), x.shape[0])
    return require_whole(abs_square(_dense(x))).sum(tuple(range(1, x.ndim)))


def times(x: Leaf, factors: jax.Array) -> Leaf:
    """Returns a widened leaf times a scalar, or times a factor for each layer."""
    if not factors.ndim:
        return scaled(x, factors)
    if is_sparse(x) and view_of(x).depth > 1:
        merged = in_order(x)
        own_factors = gather_scatter.take(meshes.replicate(factors), _layer_of_each_row(merged))
        return scaled_by_row(merged, own_factors)
    return scaled(_dense(x), jnp.expand_dims(factors, tuple(range(1, x.ndim))))


def _layer_of_each_row(x: IndexedSlices) -> jax.Array:
    return view_of(x).indices(ids_of(x))[0]


def _dense(x: Leaf) -> jax.Array:
    return map_values(widen, x).to_dense() if is_sparse(x) else widen(x)
