"""Summing the slices that have the same id."""

from typing import cast

from optaxx._foundations import exchange, meshes
from optaxx._foundations.bags import Bags
from optaxx._foundations.dtypes import is_half, widen
from optaxx._foundations.slices import (
    IndexedSlices,
    L,
    _Merged,
    flattened,
    from_bags,
    is_sparse,
    map_values,
    with_values,
)


def coalesced(x: L) -> L:
    """A sparse leaf widened and with its duplicates merged, in any order; a dense one as it is."""
    if not is_sparse(x):
        return x
    if x._is_merged():
        return map_values(widen, x) if is_half(x) else x
    axes, mesh = meshes.axes_of(x._keys), meshes.mesh_of(x._keys)
    if meshes.size(mesh, axes) > 1 and x._keys.size:  # No device needs to see all the ids.
        return cast(L, from_answers(exchange.merge(*flattened(x, axes, mesh), x.shape[x.axis]), x))
    return cast(L, in_order(x))


def in_order(x: IndexedSlices) -> IndexedSlices:
    """Like `coalesced`, with the ids on every device, and as `rows.put` wants them."""
    return x._in_order()


def from_answers(answers: exchange.Answers, asked: IndexedSlices) -> IndexedSlices:
    """Slices from what the owners of the rows of `asked` have answered."""
    out = from_bags(Bags(answers.ids[:, None], answers.values), asked.shape, asked.axis)
    # With automatic axes there is one sender, whose ids keep their order.
    out._merged = _Merged(answers.ids.shape, in_order=not meshes.axes_of(answers.ids))
    return with_values(out, out.values)
