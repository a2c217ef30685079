"""The sparse gradient of a table."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

from optaxx._backends import meshes
from optaxx._backends.meshes import Axes
from optaxx._dtypes import is_float, is_half, like, widen
from optaxx._tables import adding, bag_sums, gather_scatter, stacks
from optaxx._tables.bag_sums import Sums
from optaxx._tables.bags import Bags
from optaxx._tables.sharded_rows import Rows
from optaxx._tables.views import View
from optaxx._types import Scalar

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class _Merged(NamedTuple):
    """When the ids were last made unique. Stacking or splitting them changes their shape."""

    shape: tuple[int, ...]
    in_order: bool  # Whether they are also as `gather_scatter.put` wants them.


_Static = tuple[View, _Merged | None, int]
_Children = tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices:
    """An array that is zero outside some rows (or columns), stored as those alone.

    It stands for `zeros(shape).at[indices].add(values)`: duplicates are summed, and
    ids that are negative or too large are dropped. It is a pytree, and supports
    `+` and `-` with an array or other slices, and `*` and `/` by a scalar. Slices
    stacked by `scan` or `vmap` stand for their sum.

    The ids are stored under an opaque dtype. A stock optax transformation, which would
    scale them along with the values, therefore raises; wrap it in `lazy`.

    Args:
        indices: Integer ids, of any shape. For several axes, a tuple with an array for each.
        values: One slice for each id, shaped as `jnp.take(table, indices, axis)` is, or
            as it would be for flattened ids. For several axes, it is shaped as `table[indices]`.
        shape: The shape of the table.
        axis: 0 if the ids name rows, and 1 if they name columns. For a stack of tables it is
            `(0, 1)`, and `indices` are then the table and the row. Further axes may follow.

    Raises:
        TypeError: If `indices` are not integers or `values` are not floats.
        ValueError: If `axis` or the shape of `values` does not fit.

    Examples:
        >>> g = IndexedSlices([2, 0, 2, -1], [1.0, 2.0, 3.0, 4.0], shape=(3,))
        >>> print(g.to_dense())
        [2. 0. 4.]
    """

    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    _view: View
    _keys: jax.Array  # The ids in the view, disguised as PRNG keys.
    _slices: jax.Array  # The ids' axes come first, so that stacking just adds one to them.
    _merged: _Merged | None
    # In bags, this many ids in a row share a slice, which each may multiply by its own weight.
    _bag: int = 1
    _weights: jax.Array | None = None
    _lengths: jax.Array | None = None  # For jagged bags, in place of `_bag`.
    # How merged slices were made. Code that goes by this never reads `_slices`, so XLA does not
    # compute them. It is not part of the pytree, so it may be lost, and no result depends on it.
    _sums: Sums | None = None

    def __init__(
        self,
        indices: ArrayLike | Sequence[object],
        values: ArrayLike | Sequence[object],
        shape: Sequence[int],
        axis: int | tuple[int, ...] = 0,
    ) -> None:
        view = View.checked(shape, axis)
        ids = view.valid_ids(indices)
        values = jnp.asarray(values)
        if not is_float(values):
            raise TypeError(f"values must be floats, got {values.dtype}.")
        before = view.row_shape[: view.axis]
        after = view.row_shape[view.axis :]
        expected = (*before, *ids.shape, *after)
        empty = ids.size == values.size == 0
        if values.shape not in (expected, (*before, ids.size, *after)) and not empty:
            raise ValueError(
                f"values must have shape {expected}, for indices of shape {ids.shape} "
                f"on axis {axis} of {view.shape}, got {values.shape}."
            )
        values = values.reshape(expected)
        self._keys = _as_keys(gather_scatter.padded(ids, view.size))
        self._slices = jnp.moveaxis(values, 0, ids.ndim) if view.axis else values
        self._view = view
        self._merged = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return self._view.shape

    @property
    def axis(self) -> int | tuple[int, ...]:
        """The axis that the ids are on, or for a stack of tables, a tuple of axes."""
        return self._view.axis if self._view.depth == 1 else self._view.axes

    @property
    def indices(self) -> jax.Array | tuple[jax.Array, ...]:
        """The ids, as int32. A dropped one reads as `shape[axis]`.

        For a stack it is a tuple, with an array for each axis. The first marks the dropped ids.
        """
        indices = self._view.indices(self._ids())
        return indices[0] if len(indices) == 1 else tuple(indices)

    @property
    def values(self) -> jax.Array:
        """The slices, shaped as `jnp.take(table, indices, axis)` is, or as `stack[indices]`."""
        if self._is_bagged():
            return self._stacked().flat()[1]
        if self._view.axis:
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

    def coalesce(self) -> IndexedSlices:
        """Returns the same array with sorted, unique ids, in float32 or wider.

        Shapes are static, so the end is padded with dropped ids and zero values.
        """
        bags = self._map(widen)._bags()
        return self._as_merged(*bag_sums.merge(bags, bound=self._view.size))

    @overload
    def __add__(self, other: IndexedSlices | int) -> IndexedSlices: ...
    @overload
    def __add__(self, other: jax.Array | np.ndarray) -> jax.Array: ...
    def __add__(self, other: IndexedSlices | int | jax.Array | np.ndarray) -> Leaf:
        if isinstance(other, IndexedSlices):
            return self._joined(other)
        if isinstance(other, int) and other == 0:  # Where `sum` starts.
            return self
        table = jnp.asarray(other)
        if table.shape != self.shape or not is_float(table):
            raise ValueError(f"Cannot add {self} to {jax.typeof(table)}.")
        addend = adding.Addend(
            view=self._view,
            bags=self._map(widen)._stacked(),
            sums=self._sums,
            is_in_order=self._is_in_order(),
        )
        return adding.add(table, addend)

    __radd__ = __add__

    def __neg__(self) -> IndexedSlices:
        return self._map(jnp.negative)

    @overload
    def __sub__(self, other: IndexedSlices) -> IndexedSlices: ...
    @overload
    def __sub__(self, other: jax.Array | np.ndarray) -> jax.Array: ...
    def __sub__(self, other: IndexedSlices | jax.Array | np.ndarray) -> Leaf:
        return self + -other

    def __rsub__(self, table: jax.Array | np.ndarray) -> jax.Array:
        return -self + table

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        """Returns the whole array in NumPy, for `np.asarray`."""
        if copy is False:
            raise ValueError("Slices cannot be turned into an array without making a new one.")
        return np.array(self.to_dense(), dtype)

    def __mul__(self, factor: Scalar) -> IndexedSlices:
        if np.ndim(factor):
            return NotImplemented
        if jnp.iscomplexobj(factor):
            return self._map(lambda x: widen(x) * factor)
        return self._map(lambda x: widen(x) * like(factor, widen(x)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> IndexedSlices:
        return self * (1 / (widen(divisor) if is_half(divisor) else divisor))

    def __repr__(self) -> str:
        if not hasattr(self._keys, "shape") or not hasattr(self._slices, "dtype"):
            return f"IndexedSlices({self._keys!r}, {self._slices!r})"  # Placeholders.
        count = math.prod(self._keys.shape)
        kind = ("rows", "columns")[self._view.axis]
        return f"IndexedSlices({count} {kind} of {self.dtype}{list(self.shape)})"

    def _ids(self, word: int = 0) -> jax.Array:
        """Returns the ids in the flat table. A dropped one reads as `PADDING`."""
        return jax.random.key_data(self._keys)[..., word].view(jnp.int32) + gather_scatter.PADDING

    def _is_bagged(self) -> bool:
        return self._bag > 1 or self._weights is not None or self._lengths is not None

    def _is_merged(self) -> bool:
        return self._merged is not None and self._merged.shape == self._keys.shape

    def _is_in_order(self) -> bool:
        return self._merged == (self._keys.shape, True)

    def _stacked(self) -> Bags:
        ids = self._ids()
        if self._lengths is not None:
            return Bags(ids, self._slices, self._weights, self._lengths)
        lead = self._slices.shape[: ids.ndim]
        ids = ids.reshape(*lead, self._bag)
        weights = None if self._weights is None else self._weights.reshape(ids.shape)
        return Bags(ids, self._slices, weights)

    def _bags(self, axes: Axes = (), mesh: AbstractMesh | None = None) -> Bags:
        """Returns the ids and slices without any axes of stacking, by default on every device."""
        mesh = mesh or meshes.mesh_of(self._keys, self._slices)
        return self._stacked().unstacked(axes, mesh)

    def _joined(self, other: IndexedSlices) -> IndexedSlices:
        """Returns the sum. If the rows of one are parts of the other's, it has the larger rows."""
        depths = [view.depth for view in (self._view, other._view) if view.axis == 0]
        if other.shape != self.shape or depths == [1]:
            raise ValueError(f"Cannot add {self} and {other}.")
        if other._view != self._view:
            return by_depth(self, min(depths))._joined(by_depth(other, min(depths)))
        axes = meshes.axes_of(self._keys) or meshes.axes_of(other._keys)
        mesh = meshes.mesh_of(self._keys, other._keys)
        return from_bags(self._bags(axes, mesh).joined(other._bags(axes, mesh)), self._view)

    def _in_order(self) -> IndexedSlices:
        if self._is_in_order() and not meshes.axes_of(self._keys):
            return self._map(widen) if is_half(self) else self
        is_on_a_mesh = not meshes.mesh_of(self._keys, self._slices).empty
        if self._view.axis or not self._keys.size or is_on_a_mesh:
            return self.coalesce()
        bags = self._map(widen)._bags()
        merged = self._as_merged(*bag_sums.merge(bags, bound=bag_sums.bound_for(self._view.size)))
        if not jnp.iscomplexobj(bags.values):
            merged._sums = Sums.of(bags)
        return merged

    def _as_merged(self, ids: jax.Array, slices: jax.Array) -> IndexedSlices:
        static = self._view, _Merged(ids.shape, in_order=True), 1
        return self.tree_unflatten(static, (_as_keys(ids), slices, None, None))

    def _map(self, fn: Callable[[jax.Array], jax.Array]) -> IndexedSlices:
        """Applies an element-wise function that keeps zeros."""
        out = copy.copy(self)
        out._slices = fn(self._slices)
        if out._slices is not self._slices:
            out._sums = None
        return out

    def _with_keys(self, keys: jax.Array, view: View | None = None) -> IndexedSlices:
        """Returns the same slices for other ids, of which nothing is known."""
        static = view or self._view, None, self._bag
        return self.tree_unflatten(static, (keys, self._slices, self._weights, self._lengths))

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[object, jax.Array]], _Static]:
        key = jax.tree_util.GetAttrKey
        names = "_keys", "_slices", "_weights", "_lengths"
        children = [(key(name), getattr(self, name)) for name in names]
        return children, (self._view, self._merged, self._bag)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: _Children) -> IndexedSlices:
        self = object.__new__(cls)
        self._view, self._merged, self._bag = static
        self._keys, self._slices, self._weights, self._lengths = children
        return self


Leaf: TypeAlias = jax.Array | IndexedSlices
"""A gradient or an update of one weight."""


def is_sparse(x: object) -> TypeIs[IndexedSlices]:
    """Whether a leaf is an `IndexedSlices`."""
    return isinstance(x, IndexedSlices)


def from_bags(bags: Bags, view: View) -> IndexedSlices:
    """Returns slices from valid ids in bags."""
    weights = None if bags.weights is None else bags.weights.ravel()
    keys = _as_keys(gather_scatter.padded(bags.ids.ravel(), view.size))
    bag = bags.ids.shape[1] if bags.lengths is None else 1
    children = keys, bags.values, weights, bags.lengths
    return IndexedSlices.tree_unflatten((view, None, bag), children)


def only_ids(ids: jax.Array, view: View, dtype: DTypeLike = jnp.float32) -> IndexedSlices:
    """Returns slices of zeros, from ids in the flat table. Any that is out of range is padding."""
    ids = gather_scatter.valid_ids(ids, view.size)
    zeros = jnp.expand_dims(jnp.zeros_like(ids, dtype), range(-len(view.row_shape), 0))
    zeros = jnp.broadcast_to(zeros, (*ids.shape, *view.row_shape))
    keys = _as_keys(gather_scatter.padded(ids, view.size))
    return IndexedSlices.tree_unflatten((view, None, 1), (keys, zeros, None, None))


def view_of(x: IndexedSlices) -> View:
    return x._view


def bags_of(x: IndexedSlices, axes: Axes = (), mesh: AbstractMesh | None = None) -> Bags:
    """Returns the ids and slices without any axes of stacking, split over these explicit axes."""
    return x._bags(axes, mesh)


def ids_of(x: IndexedSlices) -> jax.Array:
    """Returns the ids in the flat table. A dropped one reads as the number of rows."""
    return jnp.minimum(x._ids(), x._view.size)


def in_view(x: IndexedSlices, view: View, ids: jax.Array | None = None) -> IndexedSlices:
    """Returns the same slices for another table, with new valid ids or with the same."""
    keys = x._keys if ids is None else _as_keys(gather_scatter.padded(ids, view.size))
    return x._with_keys(keys, view)


def by_depth(x: IndexedSlices, depth: int) -> IndexedSlices:
    """Returns the same array, as rows that the first `depth` axes name."""
    view = View(x.shape, 0, depth)
    if view == x._view:
        return x
    return from_bags(stacks.regrouped(x._bags(), x._view, depth), view)


def rows_of(merged: IndexedSlices) -> Rows:
    """Returns the rows of slices that are in order."""
    return Rows(merged._ids(), merged._view.axis, depth=merged._view.depth)


def map_arrays(fn: Callable[[jax.Array], jax.Array], x: IndexedSlices) -> IndexedSlices:
    """Applies a function of the leading axes, such as a stacking, to the ids and their slices."""
    ids, *others = jax.tree.map(fn, (x._ids(), x._slices, x._weights, x._lengths))
    slices, weights, lengths = others
    static = x._view, None, x._bag
    return x.tree_unflatten(static, (_as_keys(ids), slices, weights, lengths))


def _as_keys(ids: jax.Array, early: jax.Array | None = None) -> jax.Array:
    # `zeros_like` of a key is then a dropped id. XLA sees that `_ids` undoes this. A key has two
    # words, and only `arithmetic.waiting_for` makes them differ.
    both = ids, ids if early is None else early
    words = jnp.stack([(x - gather_scatter.PADDING).view(jnp.uint32) for x in both], axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
