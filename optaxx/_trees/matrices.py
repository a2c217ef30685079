"""Which leaves hold matrices, and on which of their axes."""

import warnings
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


def axes_of(leaves: Leaves, numbers: DimensionNumbers, stacked: Mask) -> list[MatrixAxes | None]:
    """For each leaf, its matrices' axes, or `None` if it holds none.

    Without dimension numbers, a matrix has two axes, and is the last two of a stacked leaf.
    """
    shapes = [shape_of(x) for x in leaves]
    if numbers is not None:
        given = zip(leaves.names, shapes, _by_leaf(leaves, numbers), strict=True)
        return [x and _from_numbers(name, shape, x) for name, shape, x in given]
    last_two = MuonDimensionNumbers(-2, -1)
    rows = zip(leaves.names, shapes, stacked_layers.selected(leaves, stacked), strict=True)
    return [
        _from_numbers(name, shape, last_two)
        if (len(shape) > 2 if flag else len(shape) == 2)
        else None
        for name, shape, flag in rows
    ]


def warn_if_no_matrix(name: str, shape: Shape) -> None:
    """For a leaf whose last two axes are taken for a matrix, though no dimension numbers say so."""
    if name.endswith(("bias", "scale")):
        advice = "If it is a stack of vectors, leave it out with matrices=."
    elif len(shape) > 3 and shape[1] > shape[-2]:
        advice = "If they are an attention layer's heads, give its axes as dimension numbers."
    else:
        return
    warnings.warn(f"Muon takes the last two axes of {name!r} for a matrix. {advice}", stacklevel=2)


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
        words = name.split(".")
        for prefix in (".".join(words[:n]) for n in range(len(words), -1, -1)):
            if prefix in by_name and is_entry(found := by_name[prefix]):
                return found or None
        raise ValueError(
            f"The dimension numbers have no MuonDimensionNumbers or None for {name!r}."
        )

    return [*map(entry, leaves.names)]


def _from_numbers(name: str, shape: Shape, numbers: MuonDimensionNumbers) -> MatrixAxes:
    def normal(axes: Sequence[int] | int) -> tuple[int, ...]:
        return tuple(int(a) % len(shape) for a in np.ravel(axes) if -len(shape) <= a < len(shape))

    rows, columns = map(normal, numbers)
    if not (rows and columns) or len({*rows, *columns}) < sum(map(np.size, numbers)):
        raise ValueError(f"{numbers} must name distinct axes of {name!r}, which has shape {shape}.")
    return MatrixAxes(tuple(a for a in range(len(shape)) if a not in rows + columns), rows, columns)
