"""Slices that several ids share, as those of one bag do. They are never stored once for each."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from optaxx._backends import cpu, meshes
from optaxx._backends.meshes import Axes
from optaxx._dtypes import abs_square
from optaxx._tables import gather_scatter, unique_ids

_BLOCK_BYTES = 2**22  # Small enough to stay in a CPU's cache.


class Bags(NamedTuple):
    """Row `ids[i, j]` gets `values[i] * weights[i, j]`. Ordinary slices are bags of one id."""

    ids: jax.Array
    values: jax.Array
    weights: jax.Array | None = None

    def unstacked(self, axes: Axes, mesh: AbstractMesh) -> "Bags":
        """Bags whose arrays may have several leading axes, with one, split over `axes`.

        Their order may change. Padding is added if the devices cannot have equally many.
        """
        lead = self.ids.ndim - 1
        spec = meshes.spec_of(self.ids)[:lead] if axes else [()] * lead
        count = math.prod(self.ids.shape[:lead])
        extra = -count % meshes.size(mesh, axes)

        def move(x: jax.Array, rest: meshes.Spec, padding: int) -> jax.Array:
            x = meshes.reshard(x, meshes.inserted(rest, 0, spec), mesh)
            if lead != 1:
                flat = meshes.partition(meshes.inserted(rest, 0, [sum(spec, ())]))
                x = meshes.on_shards(lambda x: jax.lax.collapse(x[None], 0, lead + 1), flat, x)
            if extra:
                x = meshes.reshard(x, [(), *rest], mesh)
                x = jax.lax.pad(x, x.dtype.type(padding), [(0, extra, 0)] + [(0, 0, 0)] * len(rest))
            return meshes.reshard(x, meshes.inserted(rest, 0, [axes]), mesh)

        return Bags(
            move(self.ids, [()], int(gather_scatter.PADDING)),
            move(self.values, meshes.spec_of(self.values)[lead:], 0),
            None if self.weights is None else move(self.weights, [()], 0),
        )

    def joined(self, other: "Bags") -> "Bags":
        """These bags and others, whose ids are split in the same way."""

        def join(a: jax.Array, b: jax.Array) -> jax.Array:
            spec = max(meshes.spec_of(a), meshes.spec_of(b), key=lambda spec: len(sum(spec, ())))
            parts = (meshes.reshard(x, spec, meshes.mesh_of(a, b)) for x in (a, b))
            return meshes.on_shards(lambda *x: jnp.concatenate(x), meshes.partition(spec), *parts)

        alike = self.ids.shape[1] == other.ids.shape[1] > 1
        if alike and (self.weights is None) == (other.weights is None):
            return jax.tree.map(join, self, other)
        ids, values = map(join, self.flat(), other.flat())
        return Bags(ids[:, None], values)

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """Each id, with a slice of its own, in place of the bags' two last axes of ids."""
        lead, values = self.ids.ndim - 1, self.values
        ids = jax.lax.collapse(self.ids, max(lead - 1, 0))
        if self.ids.shape[-1] != 1:
            values = jnp.expand_dims(values, lead)
            values = jnp.broadcast_to(values, (*self.ids.shape, *values.shape[lead + 1 :]))
            values = jax.lax.collapse(values, lead - 1, lead + 1)
        return ids, _weighted(
            values, None if self.weights is None else self.weights.reshape(ids.shape)
        )

    def add_to(self, table: jax.Array) -> jax.Array:
        """`table` with the slices added. A CPU takes one id of every bag at a time."""
        if self.ids.shape[1] == 1 or not cpu.is_lone(self):
            return gather_scatter.add(table, *self.flat(), 0, merged=False)

        def add_column(
            table: jax.Array, column: tuple[jax.Array, jax.Array | None]
        ) -> tuple[jax.Array, None]:
            ids, weights = column
            return gather_scatter.add(
                table, ids, _weighted(self.values, weights), 0, merged=False
            ), None

        columns = self.ids.T, None if self.weights is None else self.weights.T
        return jax.lax.scan(add_column, table, columns)[0]

    def merge_by_sorting(self, size: int) -> tuple[jax.Array, jax.Array]:
        """The distinct ids, in order and padded at the end, and the sum of the slices of each."""
        ids, slices = self.flat()
        if not ids.size:
            return ids, slices
        specs = tuple(meshes.partition(meshes.spec_of(x)) for x in (ids, slices))
        summed = functools.partial(unique_ids.summed, size=size)
        ids, slices = meshes.on_shards(summed, specs, ids, slices)
        return gather_scatter.padded(ids, size), slices

    def merge_by_hashing(self, size: int) -> tuple[jax.Array, jax.Array]:
        """The same in no order, for a CPU."""
        ids, placed = self.renumbered(size)
        return ids, placed.add_to(self._zeros(len(ids)))

    def renumbered(self, size: int) -> tuple[jax.Array, "Bags"]:
        """The distinct ids, and these bags with each id replaced by its place among those."""
        # Column by column, as `embedding_bag` and `add_to` go, so that the transposes cancel.
        ids, places = unique_ids.by_hashing(self.ids.T.ravel(), size)
        return ids, self._replace(ids=places.reshape(self.ids.shape[::-1]).T)

    def mean_squares(self, size: int) -> jax.Array:
        """The mean square of each row of the sum of `renumbered` bags, which has `size` rows.

        Most rows are listed once, and have the mean square of their bag. Only the others are
        summed: a block at a time, and only as many blocks as they fill.
        """
        most = self.ids.size // 2
        length = max(min(-(-most // 4), _BLOCK_BYTES // self.values[0].nbytes), 1)
        places = self.ids.T.ravel()
        own = _mean_squares(self.values)[None] * abs_square(self._weights_or_ones().T)
        both = jnp.stack([jnp.ones_like(own).ravel(), own.ravel()], axis=1)
        tally = gather_scatter.add(
            jnp.zeros_like(both, shape=(size, 2)), places, both, 0, merged=False
        )
        ranks, shared = unique_ids.numbered(tally[:, 0] > 1)
        ids = ranks.at[places].get(mode="fill", fill_value=most).reshape(own.shape)

        def measure(start: jax.Array) -> jax.Array:
            here = jnp.where(ids >= start, ids - start, length)
            return _mean_squares(self._replace(ids=here.T).add_to(self._zeros(length)))

        def unless_empty(start: jax.Array) -> jax.Array:
            zeros = jnp.zeros_like(own, shape=length)
            return jax.lax.cond(start < shared, measure, lambda _: zeros, start)

        # A loop of fixed length, so that it has a derivative.
        found = jax.lax.map(unless_empty, jnp.arange(0, most, length, jnp.int32)).ravel()
        return jnp.where(
            ranks == gather_scatter.PADDING, tally[:, 1], found.at[ranks].get(mode="clip")
        )

    def _weights_or_ones(self) -> jax.Array:
        ones = jnp.ones_like(self.values.real, shape=self.ids.shape)
        return ones if self.weights is None else self.weights.astype(self.values.dtype)

    def _zeros(self, length: int) -> jax.Array:
        return jnp.zeros_like(self.values, shape=(length, *self.values.shape[1:]))


def _mean_squares(x: jax.Array) -> jax.Array:
    return abs_square(x).reshape(len(x), -1).mean(1)


def _weighted(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    if weights is None:
        return values
    return (values * jnp.expand_dims(weights, tuple(range(weights.ndim, values.ndim)))).astype(
        values.dtype
    )
