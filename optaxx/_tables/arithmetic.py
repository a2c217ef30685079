"""Arithmetic on a gradient or an update, which may be dense or sparse."""

from collections.abc import Callable
from typing import TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from optaxx._backends import meshes, scheduling
from optaxx._backends.meshes import Axes
from optaxx._dtypes import abs_square, is_half, like, widen
from optaxx._tables import bag_sums, gather_scatter, routing
from optaxx._tables.bags import Bags
from optaxx._tables.indexed_slices import (
    IndexedSlices,
    Leaf,
    _as_keys,
    _Merged,
    from_bags,
    is_sparse,
)
from optaxx._types import Scalar

L = TypeVar("L", bound=Leaf)


def map_values(fn: Callable[[jax.Array], jax.Array], x: L) -> L:
    """Applies an element-wise `fn` that keeps zeros to a widened leaf of either kind.

    Unless `fn` is linear, coalesce first.
    """
    return cast(L, x._map(lambda v: fn(widen(v))) if is_sparse(x) else fn(widen(x)))


def scaled(x: L, factor: Scalar) -> L:
    """Returns a widened leaf of either kind, times a scalar."""
    if is_sparse(x) and (weights := x._weights) is not None and not jnp.iscomplexobj(x._slices):
        out = map_values(widen, x)  # A bag has fewer weights than its slice has entries.
        out._weights = weights * like(factor, out._slices)
        return out
    out = map_values(lambda v: v * like(factor, v), x)
    if isinstance(out, IndexedSlices) and is_sparse(x) and x._sums is not None:
        out._sums = x._sums.times(like(factor, out._slices))
    return out


def zeroed_if(condition: jax.Array, x: L) -> L:
    """Returns a widened leaf, or zeros in its place, whatever NaNs it has."""

    def clear(values: jax.Array) -> jax.Array:
        return jnp.where(condition, 0, values)

    out = map_values(clear, x)
    if isinstance(out, IndexedSlices) and out._weights is not None:
        out._weights = clear(out._weights)
    if isinstance(out, IndexedSlices) and is_sparse(x) and x._sums is not None:
        out._sums = x._sums.cleared_if(condition)
    return out


def cast_values(x: IndexedSlices, dtype: np.dtype) -> IndexedSlices:
    """Returns the same slices in another dtype."""
    real = not jnp.issubdtype(dtype, jnp.complexfloating)
    return x._map(lambda values: (values.real if real else values).astype(dtype))


def with_values(merged: IndexedSlices, values: jax.Array) -> IndexedSlices:
    """Returns the ids of coalesced slices with other values. The padding is zeroed."""
    slices = jnp.moveaxis(values, merged._view.axis, 0)
    real = (merged._ids() != gather_scatter.PADDING).reshape(-1, *[1] * (slices.ndim - 1))
    return merged._map(lambda _: jnp.where(real, slices, 0))


def squares_by_row(merged: IndexedSlices) -> jax.Array:
    """Returns the squared norm of each of the slices, which are in order."""
    if merged._sums is not None:
        return bag_sums.squares(merged._sums, bound=bag_sums.bound_for(merged._view.size))
    return abs_square(merged._slices).sum(tuple(range(1, merged._slices.ndim)))


def sum_of_squares(merged: IndexedSlices) -> jax.Array:
    """Returns the squared norm of all the slices, whose ids are distinct."""
    if merged._sums is not None:
        return squares_by_row(merged).sum()
    return abs_square(merged._slices).sum()


def scaled_by_row(merged: IndexedSlices, factors: jax.Array) -> IndexedSlices:
    """Returns each of the slices, which are in order, times a factor of its own."""
    factors = jnp.where(merged._ids() != gather_scatter.PADDING, like(factors, merged._slices), 0)
    out = merged._map(lambda slices: slices * jnp.expand_dims(factors, range(1, slices.ndim)))
    if merged._sums is not None:
        out._sums = merged._sums.times(factors)
    return out


@overload
def coalesced(x: IndexedSlices) -> IndexedSlices: ...
@overload
def coalesced(x: Leaf) -> Leaf: ...
def coalesced(x: Leaf) -> Leaf:
    """Widens a sparse leaf and merges its duplicates, in any order. A dense one stays as it is."""
    if not is_sparse(x):
        return x
    if x._is_merged():
        return map_values(widen, x) if is_half(x) else x
    axes = meshes.axes_of(x._keys)
    mesh = meshes.mesh_of(x._keys)
    if meshes.size(mesh, axes) > 1 and x._keys.size:  # No device needs to see all the ids.
        return from_answers(routing.merge(*to_send(x, axes, mesh), x._view.size), x)
    return in_order(x)


def in_order(x: IndexedSlices) -> IndexedSlices:
    """Like `coalesced`, with the ids on every device, and as `gather_scatter.put` wants them."""
    return x._in_order()


def to_send(x: IndexedSlices, axes: Axes, mesh: AbstractMesh) -> tuple[jax.Array, jax.Array]:
    """Returns a vector of ids, split over these explicit axes, and a widened slice for each."""
    ids, slices = x._map(widen)._bags(axes, mesh).flat()
    return jnp.minimum(ids, x._view.size), slices


def from_answers(answers: routing.Answers, asked: IndexedSlices) -> IndexedSlices:
    """Returns slices from what the owners of the rows of `asked` have answered."""
    out = from_bags(Bags(answers.ids[:, None], answers.values), asked._view)
    # With automatic axes there is one sender, whose ids keep their order.
    out._merged = _Merged(answers.ids.shape, in_order=not meshes.axes_of(answers.ids))
    return with_values(out, out.values)


def without_ids(x: IndexedSlices, drop: jax.Array) -> IndexedSlices:
    """Returns the slices less those of the ids that `drop` marks."""
    # `PADDING` has every bit of an id. With a select, XLA might see that it need not wait for them.
    ids = x._ids() | jnp.where(drop, gather_scatter.PADDING, 0)
    return x._with_keys(_as_keys(ids))


def waiting_for(never: jax.Array, x: IndexedSlices) -> IndexedSlices:
    """Returns the same slices, whose ids are computed only after a flag that is always false."""
    ids = scheduling.after(never, x._ids())
    return x._with_keys(_as_keys(ids, early=x._ids()))


def early_ids(x: IndexedSlices) -> jax.Array:
    """Returns the ids, with no wait for the flag of `waiting_for` or the lookups behind it."""
    return x._ids(word=1)
