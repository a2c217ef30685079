"""Bags of any length, cut into pieces of one length.

Shapes are static, so padding every bag to the longest would mostly pool padding. Here each bag is
cut into pieces, of which only the last is padded. With pieces of two ids:

    ids      a b c d e . .        pieces   [a b] [c -] [d e] [- -] [- -]
    lengths  3 0 2                bags       0     0     2    none  none

The pieces are pooled as ordinary padded bags, and then summed by bag. Their number is the most
that any lengths could need, which depends only on how many ids and bags there are.
"""

from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._backends import meshes
from optaxx._tables import gather_scatter

_LONGEST_PIECE = 8


class Pieces(NamedTuple):
    """Where each piece's ids are in the flat list, and which bag it belongs to."""

    places: jax.Array  # [pieces, length], with padding.
    bags: jax.Array  # [pieces], in order. An unused piece is past the last bag.
    lengths: jax.Array  # Of the bags. The sums are split over devices as these are.

    @staticmethod
    def of(lengths: jax.Array, ids: jax.Array) -> "Pieces":
        count, bags, mesh = len(ids), len(lengths), meshes.mesh_of(lengths, ids)
        # A longer piece means fewer rows to store, but more padding. That stays under a third.
        width = min(1 << (max(count // (3 * bags), 1).bit_length() - 1), _LONGEST_PIECE)
        axes = meshes.axes_of(lengths) or meshes.axes_of(ids)
        most = (count + bags * (width - 1)) // width
        most += -most % meshes.size(mesh, axes)

        # A bag's ids may be on any device, so each device works out all the pieces.
        ends = _ends(meshes.replicate(lengths), count)
        sizes = jnp.diff(ends, prepend=0)
        needed = (sizes + width - 1) // width
        last = jnp.cumsum(needed)
        bag = jnp.cumsum(jnp.zeros_like(last, shape=most).at[last].add(1, mode="drop"))
        shift = ends - sizes - (last - needed) * width
        places = jnp.arange(most * width, dtype=jnp.int32).reshape(most, width)
        places += gather_scatter.take(shift, bag)[:, None]
        # An unused piece reads an end of 0, and so is all padding.
        places = jnp.where(places < gather_scatter.take(ends, bag)[:, None], places, count)
        places, bag = (meshes.reshard(x, [axes], mesh) for x in (places, bag))
        return Pieces(places, bag, lengths)

    def cut(self, flat: jax.Array, padding: int) -> jax.Array:
        """An array that has an entry for each id, in pieces."""
        found = gather_scatter.look_up(meshes.replicate(flat), self.places)
        return jnp.where(self.places < len(flat), found, padding)

    def summed(self, x: jax.Array) -> jax.Array:
        """The sum for each bag of an array that has a row for each piece."""
        spec = meshes.replaced(meshes.spec_of(x), 0, meshes.spec_of(self.lengths))
        zeros = jnp.zeros((len(self.lengths), *x.shape[1:]), x.dtype)
        return zeros.at[self.bags].add(
            x,
            mode="drop",
            indices_are_sorted=True,
            wrap_negative_indices=False,
            out_sharding=meshes.out_sharding(spec, x, self.lengths),
        )


def check_lengths(lengths: ArrayLike, ids: jax.Array) -> jax.Array:
    """The lengths as int32, none of which is negative or more than there are ids."""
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
    if not traced and (total := given.sum(dtype=float)) > len(ids):
        raise ValueError(
            f"lengths add up to {total:.0f}, but there are only {len(ids)} ids. If they are "
            "PyTorch's offsets, pass their differences."
        )
    wide = jnp.asarray(lengths).astype(int if given.dtype.kind == "i" else jnp.uint32)
    return wide.clip(0, len(ids)).astype(jnp.int32)


def _ends(lengths: jax.Array, count: int) -> jax.Array:
    """Where each bag ends. From the first that runs out of ids, that is at `count`."""
    ends, bag = jnp.cumsum(lengths.astype(jnp.uint32)), jnp.arange(len(lengths))
    first = jnp.where(ends > count, bag, len(lengths)).min()  # Later sums may have wrapped around.
    return jnp.where(bag < first, ends.astype(jnp.int32), count)
