"""Reading and writing rows of a table on the devices that hold them.

Given any ids, XLA would gather a table that is split by row onto every device. So the ids are first
grouped by owner (see `routing`), and each device then indexes its own part of the table alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from optaxx._backends import accelerators, meshes
from optaxx._backends.meshes import Axes
from optaxx._tables import gather_scatter, stacks


class Split(NamedTuple):
    """A table's rows, cut into equal runs, none of which spans two devices' shares."""

    mesh: AbstractMesh
    runs: int
    axes: Axes  # The explicit axes that count the runs. With automatic axes there are none.

    @classmethod
    def of(cls, table: jax.Array, axis: int) -> "Split | None":
        """Returns `None` if the rows are known not to be split, or are best left to the compiler.

        Automatic axes do not show in a type. But however they split the rows, the number of
        shares divides both the number of rows and the size of the mesh.
        """
        mesh = meshes.mesh_of(table)
        if mesh.are_all_axes_auto:
            if accelerators.is_copied_in_loops(table, mesh):
                return None
            split = cls(mesh, math.gcd(table.shape[axis], mesh.size), ())
        else:
            axes = meshes.spec_of(table)[axis]
            split = cls(mesh, meshes.size(mesh, axes), axes)
        return split if split.runs > 1 else None


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Distinct rows of a table, and of the arrays of its state.

    Without a `split`, the ids are as `gather_scatter.put` wants them, and padding is `PADDING`.
    With one, there is an equal number for each run, and those of each run are as `put` wants.
    """

    ids: jax.Array
    axis: int
    split: Split | None = None
    depth: int = 1  # How many axes of a stack the ids run over. See `views`.

    def along(self, axis: int) -> "Rows":
        """Returns the same rows of an array that has them on another axis."""
        return dataclasses.replace(self, axis=axis)

    def unless(self, skip: jax.Array | None) -> "Rows":
        """Returns these rows, or only padding if `skip` is true."""
        ids = self.ids if skip is None else jnp.where(skip, gather_scatter.PADDING, self.ids)
        return dataclasses.replace(self, ids=ids)

    def take(self, table: jax.Array) -> jax.Array:
        table = jnp.asarray(table)
        if not gather_scatter.can_flatten(table, self.depth):
            return stacks.take(table, self.ids, self.depth)
        flat = gather_scatter.flattened(table, self.depth)
        if self._are_plain_rows():
            return gather_scatter.take_rows(flat, self.ids)
        return self._by_run(lambda table, ids: gather_scatter.take(table, ids, self.axis), flat)

    def put(self, table: jax.Array, values: jax.Array) -> jax.Array:
        table = jnp.asarray(table)
        if not gather_scatter.can_flatten(table, self.depth):
            return stacks.put(table, self.ids, values, self.depth)
        if self._are_plain_rows():
            return gather_scatter.put_rows(table, self.ids, jnp.asarray(values), depth=self.depth)
        flat = gather_scatter.flattened(table, self.depth)
        new = self._by_run(functools.partial(gather_scatter.put, axis=self.axis), flat, values)
        if self.split:
            new = meshes.reshard(new, meshes.spec_of(flat), self.split.mesh)
        return gather_scatter.unflattened(new, table)

    def _are_plain_rows(self) -> bool:
        return self.split is None and self.axis == 0

    def _by_run(
        self, fn: Callable[..., jax.Array], table: jax.Array, *values: jax.Array
    ) -> jax.Array:
        """Returns `fn(table, ids, *values)` of each run, joined along the rows' axis."""
        if self.split is None:
            return fn(table, self.ids, *values)
        mesh, runs, axes = self.split
        axis = self.axis
        size = table.shape[self.axis]
        ids = jnp.where(self.ids < size, self.ids % (size // runs), size // runs)
        if axes:
            home = meshes.replaced(meshes.spec_of(table), axis, [axes])
            block = meshes.replaced(home, axis, meshes.spec_of(ids))
            table = meshes.reshard(table, home, mesh)
            values = tuple(meshes.reshard(x, block, mesh) for x in values)
            return meshes.on_shards(fn, meshes.partition(block), table, ids, *values)

        def cut(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:axis], runs, x.shape[axis] // runs, *x.shape[axis + 1 :])

        each = jax.vmap(fn, (axis, 0, *[axis] * len(values)), axis)
        out = each(cut(table), ids.reshape(runs, -1), *map(cut, values))
        return jax.lax.collapse(out, axis, axis + 2)
