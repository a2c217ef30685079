"""Gradient norms that the overflow check has taken, so that a clip need not take them again."""

from collections.abc import Sequence

import jax

from optaxx._hints.carrier import Hint
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import norms

SQUARES = Hint[jax.Array]("squared norms")


def sums_of_squares(grads: Sequence[Leaf]) -> list[jax.Array]:
    """Like `norms.sums_of_squares`. A gradient that has been changed since is measured again."""
    known = [SQUARES.get(g) for g in grads]
    pairs = zip(grads, known, strict=True)
    fresh = iter(norms.sums_of_squares(g for g, square in pairs if square is None))
    return [next(fresh) if square is None else square for square in known]
