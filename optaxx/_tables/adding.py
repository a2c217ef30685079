"""Adding slices to a table, in the way that suits where the two are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from optaxx._backends import accelerators, meshes
from optaxx._backends.meshes import Axes
from optaxx._dtypes import widen
from optaxx._tables import bag_sums, gather_scatter, routing, stacks
from optaxx._tables.bag_sums import Sums
from optaxx._tables.bags import Bags
from optaxx._tables.sharded_rows import Split
from optaxx._tables.views import View


class Addend(NamedTuple):
    """All that is known about some widened slices."""

    view: View
    bags: Bags  # With any axes of stacking.
    sums: Sums | None  # The same, in a form that is cheaper to add.
    is_in_order: bool  # Whether the ids are as `gather_scatter.put` wants them.

    def unstacked(self, axes: Axes = (), mesh: AbstractMesh | None = None) -> Bags:
        return self.bags.unstacked(axes, mesh or meshes.mesh_of(self.bags.ids, self.bags.values))


def add(table: jax.Array, addend: Addend) -> jax.Array:
    """Returns the sum, in the table's dtype. Each weight is rounded once."""
    _, axis, depth = addend.view
    if not gather_scatter.can_flatten(table, depth):
        return _add_to_split_tables(table, addend)

    flat = gather_scatter.flattened(table, depth)
    split = Split.of(flat, axis) if meshes.axes_of(addend.bags.ids) else None
    if split is not None:
        ids, slices = addend.unstacked(split.axes, split.mesh).flat()
        flat = routing.add(flat, jnp.minimum(ids, addend.view.size), slices, axis, split)
        return gather_scatter.unflattened(flat, table)

    if addend.sums is not None and meshes.mesh_of(table).empty:
        return bag_sums.add_sums(table, addend.sums, depth=depth)

    def add_bags(table: jax.Array, bags: Bags, *, merged: bool) -> jax.Array:
        if axis:
            return bag_sums.add_plainly(table, bags, merged=merged, axis=axis)
        return bag_sums.add(table, bags, merged=merged, depth=depth)

    bags = addend.unstacked()
    if addend.is_in_order:
        return add_bags(table, bags, merged=True)

    def after_merging(table: jax.Array) -> jax.Array:
        ids, slices = bags.merge_by_sorting(addend.view.size)
        return add_bags(table, Bags(ids[:, None], slices), merged=True)

    return accelerators.alike_on_each(
        after_merging, lambda x: add_bags(x, bags, merged=False), table
    )


def _add_to_split_tables(stack: jax.Array, addend: Addend) -> jax.Array:
    view = addend.view
    bags = addend.unstacked()
    ids, slices = bags.flat() if addend.is_in_order else bags.merge_by_sorting(view.size)
    rows = widen(stacks.take(stack, ids, view.depth))
    slices = meshes.reshard(slices.astype(rows.dtype), meshes.spec_of(rows), meshes.mesh_of(rows))
    return stacks.put(stack, ids, rows + slices, view.depth)
