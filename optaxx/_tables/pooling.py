"""The weighted sum of the rows of each bag. Its derivatives are kernels too."""

import functools
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax.interpreters import ad

from optaxx._backends import meshes
from optaxx._dtypes import wide_dtype, widen
from optaxx._tables import bag_sums, gather_scatter, routing
from optaxx._tables.bags import Bags, bag_of_each_id, ends_of_bags
from optaxx._tables.kernels import library
from optaxx._tables.kernels.kernel import Kernel, LinearKernel
from optaxx._tables.sharded_rows import Split
from optaxx._tables.views import View

_LookUp = Callable[[jax.Array, jax.Array], jax.Array]


def _pool(
    table: jax.Array, ids: jax.Array, weights: jax.Array | None, lengths: jax.Array | None
) -> jax.Array:
    """Returns the widened sum of each bag. The arguments are shaped as the fields of `Bags` are."""
    rows = _wide_rows(table, ids)
    if weights is not None:
        rows = rows * weights[..., None]
    if lengths is None:
        return rows.sum(-2)

    # A bag's ids may be on any device, so each device works out where all of them belong.
    bags = bag_of_each_id(meshes.replicate(lengths), ids.shape[0])
    bags = meshes.reshard(bags, meshes.spec_of(ids), meshes.mesh_of(ids, lengths))
    spec = meshes.replaced(meshes.spec_of(rows), 0, meshes.spec_of(lengths))
    zeros = jnp.zeros((lengths.shape[0], table.shape[1]), rows.dtype)
    return zeros.at[bags].add(
        rows,
        mode="drop",
        indices_are_sorted=True,
        wrap_negative_indices=False,
        out_sharding=meshes.out_sharding(spec, rows, lengths),
    )


def _pool_natively(
    table: jax.Array, ids: jax.Array, weights: jax.Array | None, lengths: jax.Array | None
) -> jax.Array:
    result = _pooled_shape(table, ids, weights, lengths)
    return library.call("pool", [result], table, ids, weights, ends_of_bags(ids, lengths))[0]


def _pooled_shape(
    table: jax.Array, ids: jax.Array, weights: jax.Array | None, lengths: jax.Array | None
) -> jax.ShapeDtypeStruct:
    bags = ids.shape[0] if lengths is None else lengths.shape[0]
    return jax.ShapeDtypeStruct((bags, table.shape[1]), wide_dtype(table))


def _pool_transposed(
    cotangent: jax.Array,
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    lengths: jax.Array | None,
) -> jax.Array:
    """Returns the gradient of the table, or else that of the weights."""
    if not ad.is_undefined_primal(table):
        return dots(table, ids, cotangent, lengths)
    zeros = jnp.zeros(table.aval.shape, table.aval.dtype)
    return bag_sums.add(zeros, Bags(ids, cotangent, weights, lengths), merged=False)


def _pool_over_tables(
    stack: jax.Array, ids: jax.Array, weights: jax.Array | None, lengths: jax.Array | None
) -> jax.Array:
    """Pools each table's own bags, as bags of the flat table."""
    is_static = not any(map(jax.export.is_symbolic_dim, stack.shape))
    view = View.along(stack.shape, (0, 1)) if is_static else None
    if view is None or not stack.size:
        return jax.vmap(_pool)(stack, ids, weights, lengths)
    ids = view.ids([jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0), ids])
    flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (stack, ids, weights, lengths))
    return pool(*flat).reshape(len(stack), -1, stack.shape[2])


pool = LinearKernel(
    "pool_bags",
    _pool,
    _pool_natively,
    _pooled_shape,
    _pool_transposed,
    _pool_over_tables,
    looks_up=True,
)


def _dots(
    table: jax.Array, ids: jax.Array, values: jax.Array, lengths: jax.Array | None
) -> jax.Array:
    """Returns the dot product of each id's row with the values of its bag."""
    if lengths is None:
        values = values[:, None]
    else:
        values = gather_scatter.take(values, bag_of_each_id(lengths, ids.shape[0]))
    return (_wide_rows(table, ids) * values).sum(-1)


def _dots_natively(
    table: jax.Array, ids: jax.Array, values: jax.Array, lengths: jax.Array | None
) -> jax.Array:
    result = _dots_shape(table, ids, values, lengths)
    return library.call("dots", [result], table, ids, ends_of_bags(ids, lengths), values)[0]


def _dots_shape(
    table: jax.Array, ids: jax.Array, values: jax.Array, lengths: jax.Array | None
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(ids.shape, values.dtype)


dots = Kernel("dot_bags", _dots, _dots_natively, _dots_shape, looks_up=True)


def _wide_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the widened row of each id. The table's gradient is summed in float32 or wider.

    In bfloat16, a sum of ones would stop at 256. To look the rows up in a widened table would have
    the right gradient, but XLA would convert the whole table. So only the derivative does that.
    """
    look_up = gather_scatter.take
    split = Split.of(table, 0)
    if split is not None and split.axes:
        look_up = functools.partial(routing.look_up, split=split)
    if not isinstance(table, jax.core.Tracer):
        return widen(look_up(table, ids))
    return _rows_of_both(look_up, jax.lax.stop_gradient(table), widen(table), ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rows_of_both(look_up: _LookUp, table: jax.Array, wide: jax.Array, ids: jax.Array) -> jax.Array:
    return widen(look_up(table, ids))


@_rows_of_both.defjvp
def _rows_of_both_jvp(
    look_up: _LookUp, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Uses a plain gather, whose transpose is a scatter that `sparse_value_and_grad` can read."""
    return _rows_of_both(look_up, *primals), gather_scatter.look_up(tangents[1], primals[2])
