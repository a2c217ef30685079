"""Which axes of a weight name its rows.

A plain table has its rows on the first axis, or its columns on the second. In a stack of tables of
shape `[tables, rows, width]`, two indices name a row. We number those rows as in the flat table of
shape `[tables * rows, width]`, so that all the code that groups, sums and routes ids sees only
flat tables. The weights and their state keep their own shapes, and `Rows` reads and writes them.
"""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._tables import gather_scatter
from optaxx._types import Shape

MOST_ROWS = 2**31 - 1
"""Ids are int32, and one value is kept for padding."""


class View(NamedTuple):
    """A weight's shape, and the `depth` axes from `axis` on that together name a row."""

    shape: Shape
    axis: int = 0
    depth: int = 1

    @staticmethod
    def along(shape: Shape, axes: Sequence[int]) -> "View | None":
        """Returns the view in which these axes name a row, or `None` if there can be none."""
        if not _can_name_rows(tuple(axes), shape):
            return None
        view = View(shape, axes[0], len(axes))
        return view if view.size <= MOST_ROWS else None

    @staticmethod
    def checked(shape: Sequence[int], axis: int | tuple[int, ...]) -> "View":
        """Returns the view that a user's arguments name."""
        shape = tuple(int(length) for length in shape)
        axes = axis if isinstance(axis, tuple) else (axis,)
        if not _can_name_rows(axes, shape):
            raise ValueError(
                f"axis must be 0 or 1, or a tuple of the first axes, and fit shape {shape}, "
                f"got {axis}."
            )
        view = View(shape, int(axes[0]), len(axes))
        if not 0 < view.size <= MOST_ROWS:
            raise ValueError(f"shape must have 1 to 2**31 - 1 slices, got {shape}.")
        return view

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.axis, self.axis + self.depth))

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The axes within a row."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def size(self) -> int:
        """The number of rows."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def row_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.other_axes)

    @property
    def flat_shape(self) -> Shape:
        """The shape of the flat table."""
        return self.block_shape(self.size)

    def block_shape(self, count: int) -> Shape:
        """Returns the shape of this many rows of the flat table."""
        return (*self.row_shape[: self.axis], count, *self.row_shape[self.axis :])

    def ids(self, indices: Sequence[jax.Array]) -> jax.Array:
        """Returns the id of each row, from its int32 index on each of the axes.

        A row with any index out of range gets the id `size`, which is padding.
        """
        ids = jnp.zeros((), jnp.int32)
        is_row = jnp.ones((), bool)
        for axis, index in zip(self.axes, indices, strict=True):
            ids = ids * self.shape[axis] + index
            is_row &= (index >= 0) & (index < self.shape[axis])
        return jnp.where(is_row, ids, self.size)

    def valid_ids(self, indices: ArrayLike | Sequence[object], name: str = "indices") -> jax.Array:
        """Like `ids`, for a user's argument: one array, or for a stack, a tuple of them."""
        if self.depth == 1:
            return gather_scatter.valid_ids(indices, self.size, name)
        if not isinstance(indices, tuple) or len(indices) != self.depth:
            raise ValueError(
                f"{name} must be a tuple with an array for each of the axes {self.axes}."
            )
        valid = []
        for axis, index in zip(self.axes, cast(tuple[ArrayLike, ...], indices), strict=True):
            valid.append(gather_scatter.valid_ids(index, self.shape[axis], name))
        return self.ids(jnp.broadcast_arrays(*valid))

    def indices(self, ids: jax.Array) -> list[jax.Array]:
        """Undoes `ids`. The first index of padding is out of range."""
        rest = jnp.minimum(ids, self.size)
        indices = []
        for axis in reversed(self.axes[1:]):
            indices.append(rest % self.shape[axis])
            rest //= self.shape[axis]
        return [rest, *reversed(indices)]


def _can_name_rows(axes: tuple[int, ...], shape: Shape) -> bool:
    first_axes = tuple(range(len(axes)))
    return bool(axes) and axes in ((1,), first_axes) and axes[-1] < len(shape)


# For `catch_up` and `reset_rows`, a user names rows by hand. Those of a stack of tables are written
# `(tables, ids, ...)`, as the index of `stack[tables, ids, ...]` is. The ellipsis tells that from
# two lists of ids.

Index: TypeAlias = ArrayLike | tuple[ArrayLike | EllipsisType, ...]

STACK_FORM = "(tables, ids, ...), with the three dots"


def is_stack_index(given: object) -> bool:
    return isinstance(given, tuple) and len(given) > 1 and given[-1] is Ellipsis


def named_rows(name: str, given: Index, shape: Shape) -> tuple[View, list[ArrayLike]]:
    """Returns the view in which some rows are named, and their index on each of its axes."""
    indices = cast(list[ArrayLike], [given])
    if isinstance(given, tuple) and is_stack_index(given):
        indices = cast(list[ArrayLike], list(given[:-1]))
    view = View.along(shape, range(len(indices)))
    if view is None:
        raise ValueError(
            f"indices[{name!r}] has {len(indices)} indices, which do not fit the shape {shape}."
        )
    return view, indices
