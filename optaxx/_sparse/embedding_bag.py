"""The sum or mean of several rows of a table."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._arguments import check_choice
from optaxx._backends import meshes
from optaxx._dtypes import is_float, is_half, wide_dtype, widen
from optaxx._sparse import jagged
from optaxx._tables import gather_scatter, routing
from optaxx._tables.sharded_rows import Split

_LookUp = Callable[[jax.Array, jax.Array], jax.Array]
_UNROLL = 10  # XLA fuses this many lookups into one pass over the result.


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: str = "sum",
    lengths: ArrayLike | None = None,
) -> jax.Array:
    """Looks up each bag of ids, and sums or averages its rows.

    Bags are either padded to one length, or jagged: one flat list of ids, and their `lengths`.
    PyTorch's `embedding_bag` differs in two ways. Its default mode is the mean, and its third
    argument is `offsets`, of which `lengths` are the differences.

    An id that is negative or too large is padding: it adds nothing, is not counted in a mean,
    and trains no row. A bag that is empty or all padding gives zeros.

    The result can be differentiated with respect to the table and the weights. Unlike with
    `table[ids].sum(-2)`, the rows of all the ids are never stored, in either pass. The exception
    is a table whose rows are split over explicit mesh axes: each device then asks the owners for
    the rows of its own ids, by all-to-all, and stores those. The table's gradient is summed in
    float32 or wider, and rounded once.

    Args:
        table: An array of shape `[rows, width]`.
        ids: Integers of shape `[..., bag]`, or with `lengths`, a flat list.
        weights: A factor for each id's row, shaped as `ids` is.
        mode: `"sum"`, or `"mean"` to divide by the number of real ids in the bag.
        lengths: Of shape `[bags]`. Each bag takes that many of the next ids. Ids after the last
            bag are ignored, so batches can share one size. Traced lengths cannot be checked: a
            negative one counts as 0, and bags end where the ids do.

    Returns:
        An array of shape `[..., width]` or `[bags, width]`, in the table's dtype. It is summed in
        float32 or wider.

    Raises:
        TypeError: If `table` does not hold floats, or `ids` or `lengths` are not integers.
        ValueError: If a shape does not fit, `mode` is unknown, or `lengths` are negative or add
            up to more than there are ids.

    Examples:
        >>> table = jnp.array([[1.0], [10.0], [100.0]])
        >>> print(embedding_bag(table, jnp.array([[0, 2], [1, -1]])).ravel())
        [101.  10.]
        >>> print(embedding_bag(table, jnp.array([0, 2, 1]), lengths=jnp.array([2, 0, 1])).ravel())
        [101.   0.  10.]
    """
    check_choice("mode", mode, ("sum", "mean"))
    table = jnp.asarray(table)
    if not is_float(table):
        raise TypeError(f"table must hold floats, got {table.dtype}.")
    if table.ndim != 2 or not len(table):
        raise ValueError(f"table must have shape [rows, width], with some rows, got {table.shape}.")
    ids, dtype = gather_scatter.valid_ids(ids, len(table), "ids"), wide_dtype(table)
    if not ids.ndim:
        raise ValueError("ids must have shape [..., bag], got a scalar.")
    if weights is not None:
        weights = _checked_weights(jnp.asarray(weights), ids, lengths is None).astype(dtype)
    bags = ids.shape[:-1]
    if lengths is not None:
        lengths = jagged.check_lengths(lengths, ids)
        bags = lengths.shape
    if not ids.size or 0 in bags:
        return jnp.zeros((*bags, table.shape[1]), table.dtype)
    if lengths is None:
        total, count = _pooled(table, ids, weights)
    else:
        pieces = jagged.Pieces.of(lengths, ids)
        weights = None if weights is None else pieces.cut(weights, 0)
        total, count = map(pieces.summed, _pooled(table, pieces.cut(ids, len(table)), weights))
    if mode == "mean":
        total /= jnp.maximum(count, 1).astype(dtype)
    return total.astype(table.dtype)


def _checked_weights(weights: jax.Array, ids: jax.Array, padded: bool) -> jax.Array:
    like_offsets = padded and ids.ndim == 1 and jnp.issubdtype(weights.dtype, jnp.integer)
    advice = "The third argument is not PyTorch's offsets: for jagged bags, pass lengths=."
    if weights.shape != ids.shape:
        raise ValueError(
            f"weights must have the shape of ids, {ids.shape}, got {weights.shape}."
            + f" {advice}" * like_offsets
        )
    if like_offsets:
        warnings.warn(
            f"embedding_bag takes these integers as the weights of one bag. {advice} If they are "
            "weights, make them floats.",
            stacklevel=3,
        )
    return weights


def _pooled(
    table: jax.Array, ids: jax.Array, weights: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The widened sum of each padded bag, and its number of real ids."""
    real = ids < len(table)
    weights = None if weights is None else jnp.where(real, weights, 0)
    if (split := Split.of(table, 0)) and split.axes:
        found = _wide_rows(
            functools.partial(routing.look_up, split=split), table, _stand_in(table), ids
        )
        total = (found if weights is None else found * weights[..., None]).sum(-2)
    else:
        total = _sum_by_column(table, ids, weights)
    return total, real.sum(-1, keepdims=True)


def _sum_by_column(table: jax.Array, ids: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Looks up one id of every bag at a time."""
    # Inside `shard_map`, the table's gradient is then summed over devices once, after the loop.
    axes = tuple(meshes.varying(ids) - meshes.varying(table))
    table, wide = jax.lax.pcast((table, _stand_in(table)), axes, to="varying")

    # The weights' gradient needs the rows again. It looks them up again rather than keep them.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def term(ids: jax.Array, weights: jax.Array | None) -> jax.Array:
        found = _wide_rows(gather_scatter.look_up, table, wide, ids)
        return found if weights is None else found * weights[..., None]

    columns = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), (ids, weights))
    zeros = jnp.zeros_like(term(*jax.tree.map(lambda x: x[0], columns)))
    unroll = _UNROLL if weights is None else 1  # The weights' gradients would each need a buffer.
    total, _ = jax.lax.scan(
        lambda total, x: (total + term(*x), None), zeros, columns, unroll=unroll
    )
    return total


def _stand_in(table: jax.Array) -> jax.Array | None:
    """A float32 copy of a traced half-precision table. Only its derivative is used."""
    return widen(table) if is_half(table) and isinstance(table, jax.core.Tracer) else None


def _wide_rows(
    look_up: _LookUp, table: jax.Array, wide: jax.Array | None, ids: jax.Array
) -> jax.Array:
    """Widened rows, whose gradient goes to `wide`, where it is summed in float32.

    In bfloat16, a sum of ones would stop at 256. To look the rows up in `wide` itself would have
    the same gradient, but XLA would convert the whole table.
    """
    if wide is None:
        return widen(look_up(table, ids))
    return _rows_of_both(look_up, jax.lax.stop_gradient(table), wide, ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rows_of_both(look_up: _LookUp, table: jax.Array, wide: jax.Array, ids: jax.Array) -> jax.Array:
    return widen(look_up(table, ids))


@_rows_of_both.defjvp
def _rows_of_both_jvp(
    look_up: _LookUp, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _rows_of_both(look_up, *primals), gather_scatter.look_up(tangents[1], primals[2])
