"""The rows of a stack of tables, where its flat table will not do.

If a mesh splits each table by row, flattening would move the whole stack between the devices. Then
the stack is indexed as it is: every device gets all the ids, and handles the rows that it holds.
Automatic axes hide how an array is split, so they always take this way.
"""

import jax
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._tables import gather_scatter, unique_ids
from optaxx._tables.bags import Bags
from optaxx._tables.views import View


def take(stack: jax.Array, ids: jax.Array, depth: int) -> jax.Array:
    """Like `gather_scatter.take`, for a stack that cannot be flattened."""
    indices = View(stack.shape, 0, depth).indices(meshes.replicate(ids))
    spec = [(), *meshes.spec_of(stack)[depth:]]
    rows = stack.at[tuple(indices)].get(
        mode="fill",
        fill_value=0,
        wrap_negative_indices=False,
        out_sharding=meshes.out_sharding(spec, stack),
    )
    as_the_ids = meshes.replaced(spec, 0, meshes.spec_of(ids))
    return meshes.reshard(rows, as_the_ids, meshes.mesh_of(stack, ids))


def put(stack: jax.Array, ids: jax.Array, values: jax.Array, depth: int) -> jax.Array:
    """Like `gather_scatter.put`, for a stack that cannot be flattened."""
    indices = View(stack.shape, 0, depth).indices(meshes.replicate(ids))
    spec = meshes.spec_of(stack)
    values = meshes.reshard(values.astype(stack.dtype), [(), *spec[depth:]], meshes.mesh_of(stack))
    return stack.at[tuple(indices)].set(
        values,
        mode="drop",
        wrap_negative_indices=False,
        out_sharding=meshes.out_sharding(spec, stack),
    )


def regrouped(bags: Bags, view: View, depth: int) -> Bags:
    """Returns the same slices, as rows that the first `depth` axes name.

    Every row that overlaps one of the old ones is listed.
    """
    ids, slices = map(meshes.replicate, bags.flat())
    new = View(view.shape, 0, depth)
    if view.axis:  # A column of a stack is the same row of each table.
        in_each_table = View(view.shape, 0, 2)
        tables = jnp.arange(view.shape[0], dtype=jnp.int32)
        ids = in_each_table.ids([tables[None], ids[:, None]])
        return regrouped(_one_by_one(ids, slices, in_each_table), in_each_table, depth)

    if new.size >= view.size:
        parts = jnp.arange(new.size // view.size, dtype=jnp.int32)
        is_row = ids[:, None] < view.size
        ids = jnp.where(is_row, ids[:, None] * len(parts) + parts[None], new.size)
        return _one_by_one(ids, slices, new)

    if not meshes.mesh_of(ids, slices).empty:  # See `accelerators.alike_on_each`.
        ids, slices = unique_ids.summed(ids, slices, view.size)

    # Each old row goes to its place in a block of zeros. Ids share their blocks if they are many,
    # so that the result is never larger than the stack.
    part_count = view.size // new.size
    blocks = jnp.where(ids < view.size, ids // part_count, new.size)
    places = jnp.arange(ids.size, dtype=jnp.int32)
    if jax.export.is_symbolic_dim(ids.size) or ids.size > new.size:
        blocks, places = unique_ids.by_sorting(blocks, new.size)
    zeros = jnp.zeros((blocks.size, part_count, *view.row_shape), slices.dtype)
    return _one_by_one(blocks, zeros.at[places, ids % part_count].add(slices, mode="drop"), new)


def _one_by_one(ids: jax.Array, slices: jax.Array, view: View) -> Bags:
    """Returns bags of one id each."""
    ids = gather_scatter.padded(ids, view.size)
    return Bags(ids.reshape(ids.size, 1), slices.reshape(ids.size, *view.row_shape))
