"""Printing states and tables in a few lines."""

import math
from typing import Any, TypeVar

import jax
import jax.core

from optaxx._foundations.paths import has_state, is_state

T = TypeVar("T", bound=type)


class Text(str):
    """A string that a notebook shows as it is, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def readable(state_type: T) -> T:
    """Makes a state print its scalars in full, and only the size of its arrays."""
    state_type.__repr__ = _brief  # pyright: ignore[reportAttributeAccessIssue]
    return state_type


def nbytes(tree: Any) -> int:
    """The bytes in a tree's arrays."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def size_in_words(size: int) -> str:
    """A number of bytes, as in `1.5 MB`."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"


def _brief(x: Any) -> str:
    if is_state(x) or type(x).__repr__ is _brief:
        fields = (f"{name}={_brief(child)}" for name, child in x._asdict().items())
        return f"{type(x).__name__}({', '.join(fields)})"
    if has_state(x):
        children = jax.tree.map(lambda s: Text(_brief(s)), x, is_leaf=is_state)
        return repr(children)
    leaves = jax.tree.leaves(x)
    if not leaves or not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return repr(x)
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if concrete and x.size <= 2 and x.is_fully_addressable:
        return str(x)
    return f"<{len(leaves)} array{'s' * (len(leaves) > 1)}, {size_in_words(nbytes(x))}>"
