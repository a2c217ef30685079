"""Which leaves hold matrices, and on which of their axes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from optaxx._backends.whole_matrices import MatrixAxes
from optaxx._dtypes import shape_of
from optaxx._trees import masks, paths, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Shape, Tree

DimensionNumbers: TypeAlias = MuonDimensionNumbers | Callable[..., Tree] | Tree
"""As in optax: one, a tree of them with `None` for other leaves, or a function that gives that."""

_SMALLEST_MATRIX = 8  # A shorter axis is more likely that of a convolution's window.


def axes_of(
    leaves: Leaves, numbers: DimensionNumbers, stacked: Mask, among: Mask = None
) -> list[MatrixAxes | None]:
    """Returns the axes of each leaf's matrices, or `None` if it holds none.

    Without dimension numbers, a matrix has two axes, and is the last two of a stacked leaf. A leaf
    that `among` leaves out holds none, whatever its numbers say.
    """
    if numbers is not None:
        by_leaf = _by_leaf(leaves, numbers)
    else:
        by_leaf = []
        for x, is_stacked in zip(leaves, stacked_layers.selected(leaves, stacked), strict=True):
            ndim = len(shape_of(x))
            has_matrices = ndim > 2 if is_stacked else ndim == 2
            by_leaf.append(MuonDimensionNumbers(-2, -1) if has_matrices else None)

    found = []
    chosen = leaves.selected(among, "matrices")
    for i, (name, x) in enumerate(zip(leaves.names, leaves, strict=True)):
        own = by_leaf[i] if chosen[i] else None
        found.append(None if own is None else _from_numbers(name, shape_of(x), own))
    return found


def require_matrix(name: str, shape: Shape) -> None:
    """Raises if a leaf whose last two axes are taken for a matrix looks like something else."""
    if name.endswith(("bias", "scale")):
        advice = "If it is a stack of vectors, leave it out with matrices=."
    elif len(shape) > 3 and shape[1] > shape[-2]:
        advice = "If they are an attention layer's heads, give its axes as dimension numbers."
    else:
        return
    raise ValueError(
        f"Muon would take the last two axes of {name!r} for a matrix. {advice} If they are one, "
        "say so with optax.contrib.MuonDimensionNumbers(-2, -1)."
    )


def refuse_unnamed_stacks(leaves: Leaves, stacked: Mask) -> None:
    """Raises if any leaves look like stacks of matrices, though `stacked` leaves them out."""
    names = []
    flags = stacked_layers.selected(leaves, stacked)
    for name, x, is_stacked in zip(leaves.names, leaves, flags, strict=True):
        shape = shape_of(x)
        if is_stacked or len(shape) < 3 or min(shape[-2:]) < _SMALLEST_MATRIX:
            continue
        is_a_convolution = len(shape) > 3 and shape[0] == shape[1] < _SMALLEST_MATRIX
        if not is_a_convolution:
            names.append(name)
    if names:
        raise ValueError(
            f"muon would give AdamW to {paths.preview(names)}, which may hold stacks of "
            "matrices. If they do, name them in stacked=. If not, choose Muon's leaves with "
            "matrices=."
        )


def _by_leaf(leaves: Leaves, numbers: DimensionNumbers) -> list[MuonDimensionNumbers | None]:
    def is_entry(x: object) -> bool:
        return x is None or isinstance(x, MuonDimensionNumbers | optax.MaskedNode)

    if callable(numbers) and not any(map(is_entry, jax.tree.leaves(numbers, is_leaf=is_entry))):
        numbers = numbers(leaves.replace(map(masks.dense_stand_in, leaves)))
    # As a pytree, each would be taken apart into its axes.
    entries, structure = jax.tree.flatten(numbers, is_leaf=is_entry)
    places = dict(paths.flatten(structure.unflatten(range(len(entries)))))
    by_name = {paths.dotted(path): entries[i] for path, i in places.items() if isinstance(i, int)}

    def entry(name: str) -> MuonDimensionNumbers | None:
        """Returns the numbers of the innermost subtree that holds a leaf."""
        words = name.split(".")
        for length in range(len(words), -1, -1):
            prefix = ".".join(words[:length])
            if prefix in by_name and is_entry(by_name[prefix]):
                return by_name[prefix] or None  # A `MaskedNode` is an empty tuple.
        raise ValueError(
            f"The dimension numbers have no MuonDimensionNumbers or None for {name!r}."
        )

    return [entry(name) for name in leaves.names]


def _from_numbers(name: str, shape: Shape, numbers: MuonDimensionNumbers) -> MatrixAxes:
    ndim = len(shape)

    def in_range(axes: Sequence[int] | int) -> tuple[int, ...]:
        return tuple(int(axis) % ndim for axis in np.ravel(axes) if -ndim <= axis < ndim)

    rows = in_range(numbers.reduction_axis)
    columns = in_range(numbers.output_axis)
    named_count = np.size(numbers.reduction_axis) + np.size(numbers.output_axis)
    if not rows or not columns or len({*rows, *columns}) < named_count:
        raise ValueError(f"{numbers} must name distinct axes of {name!r}, which has shape {shape}.")
    batch = tuple(axis for axis in range(ndim) if axis not in rows + columns)
    return MatrixAxes(batch, rows, columns)
