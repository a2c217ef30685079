"""Norms in float32 or wider, over every shard of a leaf."""

import math
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp

from optaxx._foundations import cpu
from optaxx._foundations.dtypes import abs_square, is_half, root, widen
from optaxx._foundations.slices import Leaf, coalesced, is_sparse


def sums_of_squares(leaves: Iterable[Leaf]) -> list[jax.Array]:
    """The squared norm of each leaf. A sparse leaf's duplicates are merged first."""
    arrays = [coalesced(x).values if is_sparse(x) else jnp.asarray(x) for x in leaves]
    halves = [x for x in arrays if _worth_tuning(x)]
    tuned = iter(
        cpu.on_one_cpu(
            lambda xs: [cpu.half_sum_of_squares(x) for x in xs],
            lambda xs: [_plain(x) for x in xs],
            halves,
        )
    )
    return [over_shards(next(tuned) if _worth_tuning(x) else _plain(x)) for x in arrays]


def norm(squares: Sequence[jax.Array]) -> jax.Array:
    """The norm of several leaves together, from their `sums_of_squares`."""
    return root(jnp.stack(squares).sum()) if squares else jnp.zeros((), jnp.float32)


def over_shards(partial: jax.Array) -> jax.Array:
    """Inside `shard_map`, completes a sum over the mesh axes on which it varies."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return partial
    if not _varying(jax.lax.axis_index(manual[0])):
        raise ValueError(
            "Inside shard_map(check_vma=False) or pmap, a sharded leaf looks like a "
            "replicated one, so its norm cannot be taken. Use shard_map with "
            "check_vma=True, or update outside it."
        )
    axes = tuple(axis for axis in manual if axis in _varying(partial))
    return jax.lax.psum(partial, axes) if axes else partial


def over_columns(row_means: jax.Array, state: jax.Array) -> jax.Array:
    """Inside `shard_map`, completes a mean over the mesh axes that do not split the rows' state."""
    axes = tuple(_varying(row_means) - _varying(state))
    return jax.lax.pmean(row_means, axes) if axes else row_means


def global_size(x: jax.Array) -> int:
    """The number of entries in all the shards of a leaf."""
    return x.size * math.prod(map(jax.lax.axis_size, _varying(x)))


def _varying(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _worth_tuning(x: jax.Array) -> bool:
    return is_half(x) and x.size >= cpu.SMALL


def _plain(x: jax.Array) -> jax.Array:
    return abs_square(widen(x)).sum()
