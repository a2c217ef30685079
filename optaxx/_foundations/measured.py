"""Gradient norms that the overflow check has taken, so that a clip need not take them again."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax

from optaxx._foundations import norms
from optaxx._foundations.slices import Leaf

# Not a note on a state, because `clip_by_norm` has none of its own.
_KNOWN = contextvars.ContextVar[Sequence[tuple[Leaf, jax.Array]]]("known_norms", default=())


@contextlib.contextmanager
def knowing(grads: Sequence[Leaf], squares: Sequence[jax.Array]) -> Iterator[None]:
    """Within this block, `sums_of_squares` gives `squares` for these very arrays."""
    token = _KNOWN.set(list(zip(grads, squares, strict=True)))
    try:
        yield
    finally:
        _KNOWN.reset(token)


def sums_of_squares(grads: Sequence[Leaf]) -> list[jax.Array]:
    """Like `norms.sums_of_squares`. A gradient that has been changed since is measured again."""
    known = [next((square for x, square in _KNOWN.get() if x is g), None) for g in grads]
    pairs = zip(grads, known, strict=True)
    fresh = iter(norms.sums_of_squares(g for g, square in pairs if square is None))
    return [next(fresh) if square is None else square for square in known]
