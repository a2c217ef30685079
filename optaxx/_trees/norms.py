"""Norms in float32 or wider, over every shard of a leaf."""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from optaxx._backends import cpu, meshes
from optaxx._backends.meshes import Axes
from optaxx._dtypes import abs_square, is_half, root, widen
from optaxx._tables.arithmetic import coalesced, sum_of_squares
from optaxx._tables.indexed_slices import Leaf, is_sparse


def sums_of_squares(leaves: Iterable[Leaf]) -> list[jax.Array]:
    """Returns the squared norm of each leaf. A sparse leaf's duplicates are merged first."""
    leaves = [x if is_sparse(x) else jnp.asarray(x) for x in leaves]
    halves = [x for x in leaves if not is_sparse(x) and _worth_tuning(x)]
    squares_of_halves = cpu.on_one_cpu(
        lambda arrays: [cpu.half_sum_of_squares(x) for x in arrays],
        lambda arrays: [_plain(x) for x in arrays],
        halves,
    )
    tuned = iter(squares_of_halves)
    squares = []
    for x in leaves:
        if is_sparse(x):
            squares.append(sum_of_squares(coalesced(x)))
        elif _worth_tuning(x):
            squares.append(next(tuned))
        else:
            squares.append(_plain(x))
    return [over_shards(square) for square in squares]


def norm(squares: Sequence[jax.Array]) -> jax.Array:
    """Returns the norm of several leaves together, from their `sums_of_squares`."""
    total = jnp.stack(squares).sum() if squares else jnp.zeros((), jnp.float32)
    # For a lone scalar, XLA would turn the root of its square into `abs`, and hide an overflow.
    return jnp.where(jnp.isinf(total), total, root(total))


def over_shards(partial: jax.Array) -> jax.Array:
    """Inside `shard_map`, completes a sum over the mesh axes on which it varies."""
    axes = meshes.shard_axes(partial)
    return jax.lax.psum(partial, axes) if axes else partial


def over_columns(
    by_row: jax.Array, state: jax.Array, combine: Callable[[jax.Array, Axes], jax.Array]
) -> jax.Array:
    """Inside `shard_map`, completes a reduction over the axes that do not split the rows' state."""
    axes = tuple(a for a in meshes.shard_axes(by_row) if a not in meshes.varying(state))
    return combine(by_row, axes) if axes else by_row


def global_size(x: jax.Array) -> int:
    """Returns the number of entries in all the shards of a leaf."""
    return x.size * math.prod(map(jax.lax.axis_size, meshes.shard_axes(x)))


def _worth_tuning(x: jax.Array) -> bool:
    return is_half(x) and x.size >= cpu.SMALL


def _plain(x: jax.Array) -> jax.Array:
    return abs_square(widen(x)).sum()
