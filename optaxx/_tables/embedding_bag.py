"""The sum or mean of several rows of a table."""

from __future__ import annotations

from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._arguments import check_choice
from optaxx._backends import meshes
from optaxx._dtypes import is_float, wide_dtype
from optaxx._tables import gather_scatter
from optaxx._tables.pooling import pool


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

    A negative id is padding: it adds nothing, is not counted in a mean, and trains no row. A bag
    that is empty or all padding gives zeros. An id past the last row raises. If the ids are traced,
    it makes its bag NaN instead, as in `jnp.take`.

    The result can be differentiated with respect to the table and the weights. The table's
    gradient is summed in float32 or wider, and rounded once. On one CPU device, the native kernels
    never store the rows of all the ids, in either pass. If the table's rows are split over explicit
    mesh axes, each device asks the owners for the rows of its own ids, by all-to-all.

    It can be exported with symbolic numbers of bags, ids and rows. On a mesh, jagged ids are still
    one list. If each host pads its own part, pad with -1, and add that padding to the length of the
    part's last bag.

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
        ValueError: If a shape does not fit, `mode` is unknown, an id is past the last row, or
            `lengths` are negative or add up to more than there are ids.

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
    if table.ndim != 2 or table.shape[0] == 0:
        raise ValueError(f"table must have shape [rows, width], with some rows, got {table.shape}.")
    given_ids = ids
    ids = gather_scatter.valid_ids(given_ids, table.shape[0], "ids")
    dtype = wide_dtype(table)
    if not ids.ndim:
        raise ValueError("ids must have shape [..., bag], got a scalar.")
    if weights is not None:
        weights = _checked_weights(jnp.asarray(weights), ids, lengths is None).astype(dtype)
    bags = ids.shape[:-1]
    given_lengths = lengths
    if lengths is not None:
        lengths = check_lengths(lengths, ids)
        bags = lengths.shape
    if not ids.size or 0 in bags:
        return jnp.zeros((*bags, table.shape[1]), table.dtype)

    is_spoilt = _bags_past_the_table(given_ids, table.shape[0], given_lengths, lengths)
    if lengths is not None:
        ids, weights, lengths = filled(ids, weights, lengths)
    real = ids < table.shape[0]
    if weights is not None:
        weights = jnp.where(real, weights, 0)
    total = _sums(table, ids, weights, lengths)
    if mode == "mean":
        total /= jnp.maximum(_counts(real, lengths), 1).astype(dtype)
    if is_spoilt is not None:
        total += jnp.where(is_spoilt, jnp.nan, 0).astype(dtype)[..., None]
    return total.astype(table.dtype)


def _bags_past_the_table(
    ids: ArrayLike, rows: int, given_lengths: ArrayLike | None, lengths: jax.Array | None
) -> jax.Array | None:
    """Returns whether each bag has an id past the last row. If that is known now, it raises."""
    if _are_known(ids, given_lengths) and not jax.export.is_symbolic_dim(rows):
        used = np.asarray(ids)
        if given_lengths is not None:
            used = used[: np.sum(np.asarray(given_lengths))]
        if used.size and int(used.max()) >= rows:
            raise ValueError(
                f"ids has {used.max()}, but the table has only {rows} rows. Pad with -1, and hash "
                "raw ids to rows."
            )
        return None

    ids = jnp.asarray(ids)
    is_past = ids > jax.core.min_dim(rows - 1, jnp.iinfo(ids.dtype).max)
    return is_past.any(-1) if lengths is None else any_in_each_bag(is_past, lengths)


def _are_known(*arrays: ArrayLike | None) -> bool:
    for x in jax.tree.leaves(arrays):
        if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
            return False
    return True


def _checked_weights(weights: jax.Array, ids: jax.Array, padded: bool) -> jax.Array:
    like_offsets = padded and ids.ndim == 1 and jnp.issubdtype(weights.dtype, jnp.integer)
    advice = "The third argument is not PyTorch's offsets: for jagged bags, pass lengths=."
    if weights.shape != ids.shape:
        raise ValueError(
            f"weights must have the shape of ids, {ids.shape}, got {weights.shape}."
            + f" {advice}" * like_offsets
        )
    if like_offsets:
        raise ValueError(
            f"embedding_bag would take these integers as the weights of one bag. {advice} If they "
            "are weights, make them floats."
        )
    return weights


def _sums(
    table: jax.Array, ids: jax.Array, weights: jax.Array | None, lengths: jax.Array | None
) -> jax.Array:
    """Returns the widened sum of each bag. Padded bags may have any number of leading axes."""
    if lengths is not None or not meshes.mesh_of(table, ids).empty:
        return pool(table, ids, weights, lengths)
    *bags, length = ids.shape
    if weights is not None:
        weights = weights.reshape(-1, length)
    return pool(table, ids.reshape(-1, length), weights, None).reshape(*bags, table.shape[1])


def _counts(real: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Returns how many real ids each bag has, with an axis for the table's width."""
    if lengths is None:
        return real.sum(-1, keepdims=True)
    ids = jnp.where(real, 0, gather_scatter.PADDING)
    return pool(jnp.ones((1, 1), jnp.float32), ids, None, lengths)


def filled(
    ids: jax.Array, weights: jax.Array | None, lengths: jax.Array
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """Returns the same bags, in which any ids after the last are padding inside that one.

    On a mesh, the ids and their weights come back split over the devices.
    """
    mesh = meshes.mesh_of(lengths, ids)
    axes = meshes.axes_of(lengths) or meshes.axes_of(ids)
    extra = -ids.shape[0] % meshes.size(mesh, axes)
    count = ids.shape[0] + extra

    def spread(x: jax.Array) -> jax.Array:
        if extra:
            x = jnp.pad(meshes.replicate(x), (0, extra))
        return meshes.reshard(x, [axes], mesh)

    ends = _ends(meshes.replicate(lengths), ids.shape[0])
    is_spare = meshes.reshard(jnp.arange(count) >= ends[-1], [axes], mesh)
    ids = jnp.where(is_spare, gather_scatter.PADDING, spread(ids))
    weights = None if weights is None else spread(weights)
    full_lengths = jnp.diff(ends[:-1], prepend=0, append=count)
    return ids, weights, meshes.reshard(full_lengths, meshes.spec_of(lengths), mesh)


def any_in_each_bag(flags: jax.Array, lengths: jax.Array) -> jax.Array:
    """Returns whether any id of each bag is flagged."""
    ends = _ends(meshes.replicate(lengths), flags.shape[0])
    flags_before = jnp.pad(jnp.cumsum(meshes.replicate(flags), dtype=jnp.int32), (1, 0))
    found = jnp.diff(flags_before[ends], prepend=0) > 0
    return meshes.reshard(found, meshes.spec_of(lengths), meshes.mesh_of(lengths))


def check_lengths(lengths: ArrayLike, ids: jax.Array) -> jax.Array:
    """Returns the lengths as int32, none of which is negative or more than there are ids."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lengths))
    given = jnp.asarray(lengths) if traced else np.asarray(lengths)
    if given.size and not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, got {given.dtype}.")
    if given.ndim != 1 or ids.ndim != 1:
        raise ValueError(
            f"With lengths, both ids and lengths must be flat, got shapes {ids.shape} and "
            f"{given.shape}."
        )
    if not traced and (given < 0).any():
        raise ValueError(f"lengths must not be negative, got {given.min()}.")
    can_be_compared = not traced and not jax.export.is_symbolic_dim(ids.shape[0])
    if can_be_compared and given.sum(dtype=float) > len(ids):
        total = given.sum(dtype=float)
        raise ValueError(
            f"lengths add up to {total:.0f}, but there are only {len(ids)} ids. If they are "
            "PyTorch's offsets, pass their differences."
        )
    widest = np.int64 if given.dtype.kind == "i" else np.uint64
    wide = jnp.asarray(lengths).astype(jax.dtypes.canonicalize_dtype(widest))
    count = cast(int, ids.shape[0])  # Symbolic in an export.
    return wide.clip(0, count).astype(jnp.int32)


def _ends(lengths: jax.Array, count: int) -> jax.Array:
    """Returns where each bag ends. From the first that runs out of ids, that is at `count`."""
    ends = jnp.cumsum(lengths.astype(jnp.uint32))
    bag = jnp.arange(lengths.shape[0])
    # The sums after that one may have wrapped around.
    first = jnp.where(ends > count, bag, lengths.shape[0]).min()
    return jnp.where(bag < first, ends.astype(jnp.int32), count)
