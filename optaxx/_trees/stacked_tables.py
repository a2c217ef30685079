"""State that has one number for each row, when a leaf may be a stack of tables.

`init` sees no lookup, so it cannot tell a stack from a table whose rows are matrices. By default
the first axis counts the rows. For the leaves that a user's `stacked` selects, the first two do.
"""

from typing import cast

import jax
import jax.numpy as jnp

from optaxx._dtypes import widen
from optaxx._tables import gather_scatter
from optaxx._tables.arithmetic import L, map_values
from optaxx._tables.indexed_slices import Leaf, by_depth, is_sparse, view_of
from optaxx._trees import stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._warnings import warn

ROW_WISE = "For a sum for each row of each table, name it in Adagrad's stacked=."
COARSE_SCALES = (
    "Its rows are too short to have an int8 scale each. Give it bfloat16 state, with param_groups."
)


def counters(leaves: Leaves, stacked: Mask) -> list[jax.Array]:
    """Returns for each weight an int32 zero for each of its rows, sharded as those are."""
    found = []
    flags = stacked_layers.selected(leaves, stacked)
    for weight, is_a_stack in zip(leaves.arrays(), flags, strict=True):
        if not isinstance(weight, jax.ShapeDtypeStruct):
            weight = jnp.asarray(weight)
        found.append(gather_scatter.counters(weight, 2 if is_a_stack else 1))
    return found


def row_depths(leaves: Leaves, stacked: Mask) -> list[int]:
    """Returns for each leaf how many of its first axes name a row."""
    if stacked is None:
        return [1 for _ in leaves]
    depths = []
    for name, is_a_stack in zip(leaves.names, leaves.selected(stacked, "stacked"), strict=True):
        depths.append(2 if is_a_stack and not stacked_layers.is_flattened(name) else 1)
    return depths


def require_rows_of_state(name: str, x: Leaf, depth: int, advice: str) -> None:
    """Raises if a lookup had smaller rows than the state, whose first `depth` axes name its own."""
    if _has_smaller_rows(x, depth):
        raise ValueError(f"{_mismatch(name, x, depth)}, which would give wrong steps. {advice}")


def as_rows_of_state(name: str, x: L, depth: int, advice: str) -> L:
    """Returns a leaf by the rows that its state knows, which the first `depth` axes name.

    A dense leaf stays as it is, and so do the columns of a table that is not a stack. If the
    lookup had smaller rows than the state has, this warns of the cost, and ends with `advice`.
    """
    if not is_sparse(x):
        return x
    view = view_of(x)
    if _has_smaller_rows(x, depth):
        warn(f"{_mismatch(name, x, depth)}, and steps all of it. {advice}")
    is_by_column = view.axis >= depth
    if is_by_column or view.axes == tuple(range(depth)):
        return x
    return cast(L, by_depth(map_values(widen, x), depth))


def _has_smaller_rows(x: Leaf, depth: int) -> bool:
    if not is_sparse(x):
        return False
    view = view_of(x)
    return view.depth > depth or (view.axis >= depth and x.ndim > 2)


def _mismatch(name: str, x: Leaf, depth: int) -> str:
    return (
        f"{name!r} is looked up as a stack of tables, but its state takes each part of shape "
        f"{x.shape[depth:]} for one row"
    )
