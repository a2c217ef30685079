"""The sparse gradient of a table."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._foundations import cpu, duplicates, rows
from optaxx._foundations.bags import Bags
from optaxx._foundations.dtypes import is_float, is_half, like, widen
from optaxx._foundations.duplicates import Repeats
from optaxx._foundations.types import Scalar

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_Static = tuple[tuple[int, ...], int, tuple[int, ...] | None, int]


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices:
    """An array that is zero outside some rows (or columns), stored as those alone.

    It stands for `zeros(shape).at[indices].add(values)`: duplicates are summed, and
    ids that are negative or too large are dropped. It is a pytree, and supports
    `array + it`, `it + it`, and `*` and `/` by a scalar. Slices stacked by `scan` or
    `vmap` stand for their sum.

    The ids are stored under an opaque dtype. A stock optax transformation, which would
    scale them along with the values, therefore raises; wrap it in `lazy`.

    Args:
        indices: Integer ids, of any shape.
        values: One slice for each id, shaped as `jnp.take(table, indices, axis)` is, or
            as it would be for flattened ids.
        shape: The shape of the table.
        axis: 0 if the ids name rows, 1 if they name columns.

    Raises:
        TypeError: If `indices` are not integers or `values` are not floats.
        ValueError: If `axis` or the shape of `values` does not fit.

    Examples:
        >>> g = IndexedSlices([2, 0, 2, -1], [1.0, 2.0, 3.0, 4.0], shape=(3,))
        >>> print(g.to_dense())
        [2. 0. 4.]
    """

    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    shape: tuple[int, ...]
    axis: int
    _keys: jax.Array  # The ids, disguised as PRNG keys.
    _slices: jax.Array  # The ids' axes come first, so that stacking just adds one to them.
    _merged: tuple[int, ...] | None  # The ids' shape when they were last made unique.
    # In bags, this many ids in a row share a slice, which each may multiply by its own weight.
    _bag: int = 1
    _weights: jax.Array | None = None

    def __init__(
        self,
        indices: ArrayLike | Sequence[object],
        values: ArrayLike | Sequence[object],
        shape: Sequence[int],
        axis: int = 0,
    ) -> None:
        shape = tuple(int(n) for n in shape)
        if axis not in (0, 1) or axis >= len(shape):
            raise ValueError(f"axis must be 0 or 1 and fit shape {shape}, got {axis}.")
        if not 0 < shape[axis] < 2**31:
            raise ValueError(f"shape must have 1 to 2**31 - 1 slices, got {shape}.")
        ids, values = rows.valid_ids(indices, shape[axis]), jnp.asarray(values)
        if not is_float(values):
            raise TypeError(f"values must be floats, got {values.dtype}.")
        before, after = shape[:axis], shape[axis + 1 :]
        expected = (*before, *ids.shape, *after)
        empty = ids.size == values.size == 0
        if values.shape not in (expected, (*before, ids.size, *after)) and not empty:
            raise ValueError(
                f"values must have shape {expected}, for indices of shape {ids.shape} "
                f"on axis {axis} of {shape}, got {values.shape}."
            )
        values = values.reshape(expected)
        self._keys = _as_keys(ids, shape[axis])
        self._slices = jnp.moveaxis(values, 0, ids.ndim) if axis else values
        self.shape, self.axis, self._merged = shape, axis, None

    @property
    def indices(self) -> jax.Array:
        """The ids, as int32. A dropped one reads as `shape[axis]`."""
        words = jax.random.key_data(self._keys)
        return self.shape[self.axis] - words[..., 0].astype(jnp.int32)

    @property
    def values(self) -> jax.Array:
        """The slices, shaped as `jnp.take(table, indices, axis)` is."""
        if self._is_bagged():
            return self._bags().flat()[1].reshape(*self._keys.shape, *self.shape[1:])
        if self.axis:
            return jnp.moveaxis(self._slices, self._keys.ndim, 0)
        return self._slices

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self._slices.dtype

    @property
    def ndim(self) -> int:
        """The rank of the table."""
        return len(self.shape)

    def to_dense(self) -> jax.Array:
        """Returns the whole array. Duplicates are summed in float32 or wider."""
        return jnp.zeros(self.shape, self.dtype) + self

    def coalesce(self) -> "IndexedSlices":
        """Returns the same array with sorted, unique ids, in float32 or wider.

        Shapes are static, so the end is padded with dropped ids and zero values.
        """
        return self._merge(None)

    @overload
    def __add__(self, other: "IndexedSlices | int") -> "IndexedSlices": ...
    @overload
    def __add__(self, other: jax.Array | np.ndarray) -> jax.Array: ...
    def __add__(self, other: "IndexedSlices | int | jax.Array | np.ndarray") -> "Leaf":
        if isinstance(other, IndexedSlices):
            if (other.shape, other.axis) != (self.shape, self.axis):
                raise ValueError(f"Cannot add {self} and {other}.")
            a, b = self._bags(), other._bags()
            if self._bag == other._bag > 1 and (a.weights is None) == (b.weights is None):
                return from_bags(jax.tree.map(lambda *x: jnp.concatenate(x), a, b), self.shape)
            pairs = zip(a.flat(), b.flat(), strict=True)
            return self._with(*(jnp.concatenate(pair) for pair in pairs))
        if isinstance(other, int) and other == 0:  # Where `sum` starts.
            return self
        table = jnp.asarray(other)
        if table.shape != self.shape or not is_float(table):
            raise ValueError(f"Cannot add {self} to {jax.typeof(table)}.")
        if is_half(table):  # Round each weight once, however often its id repeats.
            merged = coalesced(self)
            ids = merged.indices
            summed = rows.take(table, ids, self.axis) + merged.values
            return rows.put(table, ids, summed, self.axis)
        if self._is_bagged():
            return self._bags().add_to(table)
        ids, slices = self._bags().flat()
        values = jnp.moveaxis(slices, 0, self.axis)
        return rows.add(table, ids, values, self.axis, merged=self._merged == self._keys.shape)

    __radd__ = __add__

    def __mul__(self, factor: Scalar) -> "IndexedSlices":
        if np.ndim(factor):
            return NotImplemented
        if jnp.iscomplexobj(factor):
            return self._map(lambda x: widen(x) * factor)
        return self._map(lambda x: widen(x) * like(factor, widen(x)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> "IndexedSlices":
        return self * (1 / divisor)

    def __repr__(self) -> str:
        if not hasattr(self._keys, "shape") or not hasattr(self._slices, "dtype"):
            return f"IndexedSlices({self._keys!r}, {self._slices!r})"  # Placeholders.
        count, kind = math.prod(self._keys.shape), ("rows", "columns")[self.axis]
        return f"IndexedSlices({count} {kind} of {self.dtype}{list(self.shape)})"

    def _is_bagged(self) -> bool:
        return self._bag > 1 or self._weights is not None

    def _bags(self) -> Bags:
        """The ids and slices without any axes of stacking, on every device."""
        ids, slices = rows.replicate(self.indices), rows.replicate(self._slices)
        slices = slices.reshape(ids.size // self._bag, *slices.shape[ids.ndim :])
        ids = ids.reshape(len(slices), self._bag)
        weights = (
            None if self._weights is None else rows.replicate(self._weights).reshape(ids.shape)
        )
        return Bags(ids, slices, weights)

    def _merge(self, repeats: Repeats | None) -> "IndexedSlices":
        bags = self._bags()
        bags = bags._replace(values=widen(bags.values))
        ids, slices = bags.merge(self.shape[self.axis], repeats)
        merged = self._with(ids, slices)
        merged._merged = ids.shape
        return merged

    def _with(self, ids: jax.Array, slices: jax.Array) -> "IndexedSlices":
        values = jnp.moveaxis(slices, 0, self.axis)
        return IndexedSlices(ids, values, self.shape, self.axis)

    def _map(self, fn: Callable[[jax.Array], jax.Array]) -> "IndexedSlices":
        """Applies an element-wise function that keeps zeros."""
        static = self.tree_flatten_with_keys()[1]
        return self.tree_unflatten(static, (self._keys, fn(self._slices), self._weights))

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[object, jax.Array]], _Static]:
        key = jax.tree_util.GetAttrKey
        children = [(key(name), getattr(self, name)) for name in ("_keys", "_slices", "_weights")]
        return children, (self.shape, self.axis, self._merged, self._bag)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[object]) -> "IndexedSlices":
        self = object.__new__(cls)
        self.shape, self.axis, self._merged, self._bag = static
        self._keys, self._slices, self._weights = cast(tuple[jax.Array, ...], children)
        return self


Leaf: TypeAlias = jax.Array | IndexedSlices
"""A gradient or an update of one weight."""

L = TypeVar("L", bound=Leaf)


def is_sparse(x: object) -> "TypeIs[IndexedSlices]":
    """Whether a leaf is an `IndexedSlices`."""
    return isinstance(x, IndexedSlices)


def from_bags(bags: Bags, shape: tuple[int, ...]) -> IndexedSlices:
    """Slices by row, from valid ids in bags."""
    weights = None if bags.weights is None else bags.weights.ravel()
    children = _as_keys(bags.ids.ravel(), shape[0]), bags.values, weights
    return IndexedSlices.tree_unflatten((shape, 0, None, bags.ids.shape[1]), children)


def as_bags(x: IndexedSlices) -> Bags | None:
    """The widened slices, if several ids share each."""
    return map_values(widen, x)._bags() if x._bag > 1 else None


def repeats_of(leaves: Sequence[Leaf]) -> list[Repeats | None]:
    """On a lone CPU, the repeated ids of each sparse leaf that may have any, found in one go."""
    tables = {
        i: x
        for i, x in enumerate(leaves)
        if is_sparse(x) and x._keys.size and x._merged != x._keys.shape and cpu.is_lone(x)
    }
    ids, sizes = (
        [x._bags().ids.ravel() for x in tables.values()],
        [x.shape[x.axis] for x in tables.values()],
    )
    found = dict(zip(tables, duplicates.by_hashing(ids, sizes) if tables else (), strict=True))
    return [found.get(i) for i in range(len(leaves))]


def coalesced(x: L, repeats: Repeats | None = None) -> L:
    """A sparse leaf widened and with its duplicates merged, in any order; a dense one as it is."""
    if not is_sparse(x):
        return x
    if x._merged != x._keys.shape:
        return cast(L, x._merge(repeats or repeats_of([x])[0]))
    return map_values(widen, x) if is_half(x) else x


def all_coalesced(leaves: Iterable[Leaf]) -> list[Leaf]:
    """`coalesced` of each leaf. For many tables this is a much shorter program."""
    leaves = list(leaves)
    return list(map(coalesced, leaves, repeats_of(leaves)))


def without_ids(x: IndexedSlices, drop: jax.Array) -> IndexedSlices:
    """The slices less those of the ids that `drop` marks."""
    ids = jnp.where(drop, x.shape[x.axis], x.indices)
    static = x.shape, x.axis, None, x._bag
    return x.tree_unflatten(static, (_as_keys(ids, x.shape[x.axis]), x._slices, x._weights))


def zeroed_if(condition: jax.Array, x: Leaf) -> Leaf:
    """A widened leaf, or zeros in its place, whatever NaNs it has."""

    def clear(values: jax.Array) -> jax.Array:
        return jnp.where(condition, 0, values)

    x = map_values(clear, x)
    if is_sparse(x) and x._weights is not None:
        x._weights = clear(x._weights)
    return x


def map_values(fn: Callable[[jax.Array], jax.Array], x: L) -> L:
    """Applies an element-wise `fn` that keeps zeros to a widened leaf of either kind.

    Unless `fn` is linear, coalesce first.
    """
    return cast(L, x._map(lambda v: fn(widen(v))) if is_sparse(x) else fn(widen(x)))


def cast_values(x: IndexedSlices, dtype: np.dtype) -> IndexedSlices:
    """The same slices in another dtype."""
    real = not jnp.issubdtype(dtype, jnp.complexfloating)
    return x._map(lambda values: (values.real if real else values).astype(dtype))


def with_values(merged: IndexedSlices, values: jax.Array) -> IndexedSlices:
    """The ids of coalesced slices with other values. The padding is zeroed."""
    slices = jnp.moveaxis(values, merged.axis, 0)
    real = merged.indices < merged.shape[merged.axis]
    real = real.reshape(-1, *[1] * (merged.ndim - 1))
    return merged._map(lambda _: jnp.where(real, slices, 0))


def scaled(x: L, factor: Scalar) -> L:
    """A widened leaf of either kind, times a scalar."""
    return map_values(lambda v: v * like(factor, v), x)


def dense(x: Leaf, table: jax.Array) -> jax.Array:
    """A widened dense leaf. A sparse one takes the sharding of `table`."""
    return jnp.zeros_like(widen(table)) + x if is_sparse(x) else widen(x)


def _as_keys(ids: jax.Array, size: int) -> jax.Array:
    # Counted from the end, so that `zeros_like` of a key is a dropped id.
    words = jnp.stack([(size - ids).astype(jnp.uint32)] * 2, axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
