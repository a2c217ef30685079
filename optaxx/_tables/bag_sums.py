"""Summing the slices of bags by id, and adding those sums to a table.

Each operation here is a `Kernel`, and its plain form comes first. The native forms all start by
grouping the same ids, and the plain ones by sorting them. XLA sees that, and does it once.
"""

import math
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from optaxx._dtypes import abs_square, is_half, widen
from optaxx._tables import gather_scatter
from optaxx._tables.bags import Bags, ends_of_bags
from optaxx._tables.kernels import library
from optaxx._tables.kernels.kernel import Kernel


class Sums(NamedTuple):
    """The sum of the slices of each distinct id of some widened bags, not yet computed.

    A clip, a guard, row-wise Adagrad and a learning rate only measure these sums and multiply
    them. On a CPU it is faster to sum the bags again for each use than to store the sums.
    """

    bags: Bags
    factors: jax.Array  # What to multiply by: one number for all the sums, or one for each.
    cleared: jax.Array  # Whether the sums count as zeros, whatever NaNs they have.

    @staticmethod
    def of(bags: Bags) -> "Sums":
        return Sums(bags, jnp.ones((), bags.values.dtype), jnp.zeros((), bool))

    def times(self, factors: jax.Array | float) -> "Sums":
        return self._replace(factors=self.factors * factors)

    def cleared_if(self, condition: jax.Array) -> "Sums":
        return Sums(self.bags, jnp.where(condition, 1, self.factors), self.cleared | condition)

    def computed(self, bound: int) -> tuple[jax.Array, jax.Array]:
        """Returns the distinct ids and their sums, in plain JAX."""
        ids, sums = self.bags.merge_by_sorting(bound)
        factors = jnp.expand_dims(self.factors, tuple(range(self.factors.ndim, sums.ndim)))
        return ids, jnp.where(self.cleared, 0, sums) * factors


class _Groups(NamedTuple):
    """The result of `group` in `rows.cc`."""

    ids: jax.Array
    bags: jax.Array
    weights: jax.Array
    ends: jax.Array

    @staticmethod
    def of(bags: Bags, bound: int) -> "_Groups":
        count = bags.ids.size
        for_each_row = jax.ShapeDtypeStruct((_room(bags, bound),), jnp.int32)
        results = (
            for_each_row,
            for_each_row,
            jax.ShapeDtypeStruct((count,), jnp.int32),
            jax.ShapeDtypeStruct((0 if bags.weights is None else count,), jnp.float32),
            jax.ShapeDtypeStruct((5, count), jnp.int32),  # Room to sort in.
        )
        weights = None if bags.weights is None else widen(bags.weights)
        bag_ends = ends_of_bags(bags.ids, bags.lengths)
        found = library.call("group", results, bags.ids, weights, bag_ends, bound=bound)
        ids, ends, sources, weights, _ = found
        return _Groups(ids, sources, weights, ends)


def bound_for(size: int) -> int:
    """Rounds a table's size up to a power of two, so that tables share their compiled loops."""
    return min(1 << (size - 1).bit_length(), int(gather_scatter.PADDING))


def _room(bags: Bags, bound: int) -> int:
    """Returns the most distinct ids that there can be."""
    return jax.core.min_dim(bags.ids.size, bound)


def _operands(sums: Sums, bound: int) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Returns the distinct ids, and the arguments by which `rows.cc` knows their sums."""
    groups = _Groups.of(sums.bags, bound)
    ends = jnp.where(sums.cleared, 0, groups.ends)
    return groups.ids, (sums.bags.values, groups.bags, groups.weights, ends, sums.factors)


def _merge(bags: Bags, *, bound: int) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct ids, which are below `bound`, and the sum of each one's slices."""
    return bags.merge_by_sorting(bound)


def _merge_natively(bags: Bags, *, bound: int) -> tuple[jax.Array, jax.Array]:
    groups = _Groups.of(bags, bound)
    results = _merged_shapes(bags, bound=bound)[1:]
    (sums,) = library.call("pool", results, bags.values, groups.bags, groups.weights, groups.ends)
    return groups.ids, sums


def _merged_shapes(bags: Bags, *, bound: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    room = _room(bags, bound)
    ids = jax.ShapeDtypeStruct((room,), jnp.int32)
    return ids, jax.ShapeDtypeStruct((room, *bags.values.shape[1:]), bags.values.dtype)


merge = Kernel("merge_bags", _merge, _merge_natively, _merged_shapes)


def _squares(sums: Sums, *, bound: int) -> jax.Array:
    """Returns the squared norm of each sum."""
    _, rows = sums.computed(bound)
    return abs_square(rows).reshape(rows.shape[0], math.prod(rows.shape[1:])).sum(1)


def _squares_natively(sums: Sums, *, bound: int) -> jax.Array:
    _, operands = _operands(sums, bound)
    return library.call("squares", [_squares_shape(sums, bound=bound)], *operands)[0]


def _squares_shape(sums: Sums, *, bound: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((_room(sums.bags, bound),), sums.bags.values.dtype)


squares = Kernel("squares_of_sums", _squares, _squares_natively, _squares_shape)


def _add_sums(table: jax.Array, sums: Sums, *, depth: int = 1) -> jax.Array:
    """Returns `table` with each sum added to its row, which the first `depth` axes name."""
    ids, rows = sums.computed(bound_for(math.prod(table.shape[:depth])))
    return _add(table, Bags(ids[:, None], rows), merged=True, depth=depth)


def _add_sums_natively(table: jax.Array, sums: Sums, *, depth: int = 1) -> jax.Array:
    ids, operands = _operands(sums, bound_for(math.prod(table.shape[:depth])))
    return library.call_in_place("add", table, ids, *operands, depth=depth)


add_sums = Kernel("add_sums", _add_sums, _add_sums_natively, lambda table, *_, **options: table)


def add_plainly(table: jax.Array, bags: Bags, *, merged: bool, axis: int = 0) -> jax.Array:
    """Returns `table` with widened bags added. With `merged`, their ids are as `put` wants them."""
    if not is_half(table):
        ids, slices = bags.flat()
        return gather_scatter.add(table, ids, jnp.moveaxis(slices, 0, axis), axis, merged=merged)
    # Round each weight once, however often its id repeats.
    ids, slices = bags.flat() if merged else bags.merge_by_sorting(table.shape[axis])
    rows = widen(gather_scatter.take(table, ids, axis)) + jnp.moveaxis(slices, 0, axis)
    return gather_scatter.put(table, ids, rows, axis)


def _add(table: jax.Array, bags: Bags, *, merged: bool, depth: int = 1) -> jax.Array:
    flat = add_plainly(gather_scatter.flattened(table, depth), bags, merged=merged)
    return gather_scatter.unflattened(flat, table)


def _add_natively(table: jax.Array, bags: Bags, *, merged: bool, depth: int = 1) -> jax.Array:
    if not merged:
        return _add_sums_natively(table, Sums.of(bags), depth=depth)
    places = jnp.arange(bags.ids.size, dtype=jnp.int32)  # Each sum has one term.
    operands = bags.values, places, None, places + 1, None
    return library.call_in_place("add", table, bags.ids, *operands, depth=depth)


add = Kernel("add_bags", _add, _add_natively, lambda table, *_, **options: table)
