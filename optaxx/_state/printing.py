"""Printing states and tables in a few lines."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import jax
import jax.core
import numpy as np

from optaxx._trees import flax_boxes
from optaxx._trees.paths import fields_of, has_state, is_state
from optaxx._types import Tree

_WIDTH = 88
_INDENT = "  "


class Text(str):
    """A string that a notebook shows as it is, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def nbytes(tree: Tree) -> int:
    """Returns the bytes in a tree's arrays."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def size_in_words(size: int) -> str:
    """Returns a number of bytes, as in `1.5 MB`."""
    if size < 1000:
        return f"{size} B"
    power = min((len(str(size)) - 1) // 3, 4)
    prefix = "kMGT"[power - 1]
    return f"{size / 1000**power:.1f} {prefix}B"


def aligned(table: Sequence[Sequence[str]], left: int) -> list[str]:
    """Returns the lines of a table. The first columns are aligned `left`, and the others right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for cells in table:
        padded = [
            *map(str.ljust, cells[:left], widths),
            *map(str.rjust, cells[left:], widths[left:]),
        ]
        lines.append("  ".join(padded).rstrip())
    return lines


def brief(state: Tree) -> str:
    """Returns a state as text, with its scalars in full and only the size of its arrays."""
    return _text(state, room=_WIDTH)


def _text(x: Tree, room: int) -> str:
    """Returns one line if that fits in `room` characters, and else a line for each part."""
    if is_state(x) or type(x).__repr__ is brief:
        fields = {f"{name}=": field for name, field in fields_of(x).items()}
        return _listed(f"{type(x).__name__}(", list(fields.items()), ")", room)
    if isinstance(x, Mapping) and has_state(x):
        return _listed("{", [(f"{key!r}: ", value) for key, value in x.items()], "}", room)
    if isinstance(x, tuple | list) and has_state(x):
        return _listed("(", [("", link) for link in x], ")", room)
    return _arrays(x)


def _listed(start: str, parts: list[tuple[str, Tree]], end: str, room: int) -> str:
    texts = [label + _text(part, room - len(_INDENT)) for label, part in parts]
    line = start + ", ".join(texts) + end
    if len(line) <= room and "\n" not in line:
        return line
    body = textwrap.indent("".join(f"{text},\n" for text in texts), _INDENT)
    return f"{start}\n{body}{end}"


def _arrays(x: Tree) -> str:
    x = flax_boxes.unbox(x)
    leaves = jax.tree.leaves(x)
    if not leaves or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
        return repr(x)
    is_here = isinstance(x, np.ndarray)
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        is_here = x.is_fully_addressable and not x.is_deleted()
    if is_here and leaves[0].size <= 2:
        return str(x)
    noun = "arrays" if len(leaves) > 1 else "array"
    return f"<{len(leaves)} {noun}, {size_in_words(nbytes(x))}>"
