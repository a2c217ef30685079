"""Slices that several ids share, as those of one bag do. They are never stored once for each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._foundations import cpu, duplicates, rows
from optaxx._foundations.dtypes import abs_square
from optaxx._foundations.duplicates import Repeats

_BLOCK_BYTES = 2**22  # Small enough to stay in a CPU's cache.


class Bags(NamedTuple):
    """Row `ids[i, j]` gets `values[i] * weights[i, j]`. Ordinary slices are bags of one id."""

    ids: jax.Array
    values: jax.Array
    weights: jax.Array | None = None

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """Each id, with a slice of its own."""
        values = self.values
        if self.ids.shape[1] != 1:
            values = jnp.repeat(values, self.ids.shape[1], axis=0)
        weights = None if self.weights is None else self.weights.ravel()
        return self.ids.ravel(), _weighted(values, weights)

    def add_to(self, table: jax.Array) -> jax.Array:
        """`table` with the slices added. A CPU takes one id of every bag at a time."""
        if self.ids.shape[1] == 1 or not cpu.is_lone(self):
            return rows.add(table, *self.flat(), 0, merged=False)

        def add_column(
            table: jax.Array, column: tuple[jax.Array, jax.Array | None]
        ) -> tuple[jax.Array, None]:
            ids, weights = column
            return rows.add(table, ids, _weighted(self.values, weights), 0, merged=False), None

        columns = self.ids.T, None if self.weights is None else self.weights.T
        return jax.lax.scan(add_column, table, columns)[0]

    def merge(self, size: int, repeats: Repeats | None) -> tuple[jax.Array, jax.Array]:
        """The distinct ids, padded at the end, and the sum of the slices of each.

        Unless their `repeats` are given, the ids are sorted to find those.
        """
        if repeats:
            return repeats[0], self.renumbered(repeats).add_to(self._zeros(len(repeats[0])))
        ids, slices = self.flat()
        if not ids.size:
            return ids, slices
        ordered, order = jax.lax.sort_key_val(ids, jnp.arange(ids.size, dtype=jnp.int32))
        distinct, place = duplicates.of_sorted(ordered, size)
        slices = slices.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return distinct, jax.ops.segment_sum(slices, place, len(distinct), indices_are_sorted=True)

    def renumbered(self, repeats: Repeats) -> "Bags":
        """These bags, with each id replaced by its place among the distinct ones."""
        return self._replace(ids=repeats[1].reshape(self.ids.shape))

    def mean_squares(self, size: int) -> jax.Array:
        """The mean square of each row of the sum of `renumbered` bags, which has `size` rows.

        The rows are summed a block at a time, and only as many blocks as the batch fills.
        """
        length = min(size, max(_BLOCK_BYTES // self.values[0].nbytes, 1))
        used = jnp.where(self.ids < size, self.ids, -1).max() + 1

        def measure(start: jax.Array) -> jax.Array:
            ids = jnp.where((self.ids >= start) & (self.ids < size), self.ids - start, length)
            block = self._replace(ids=ids).add_to(self._zeros(length))
            return abs_square(block).reshape(length, -1).mean(1)

        def unless_empty(start: jax.Array) -> jax.Array:
            zeros = jnp.zeros_like(self.values.real, shape=length)
            return jax.lax.cond(start < used, measure, lambda _: zeros, start)

        # A loop even for one block: XLA reuses memory between loops, but not outside them.
        return jax.lax.map(unless_empty, jnp.arange(0, size, length, jnp.int32)).ravel()[:size]

    def _zeros(self, length: int) -> jax.Array:
        return jnp.zeros_like(self.values, shape=(length, *self.values.shape[1:]))


def _weighted(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    if weights is None:
        return values
    return (values * weights.reshape(-1, *[1] * (values.ndim - 1))).astype(values.dtype)
