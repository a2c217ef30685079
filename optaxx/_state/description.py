"""For each array of a state: whose it is, which of its axes are which, and what it holds.

Our states declare that, by the types of their fields. Any other is probed, once for each call of
`describe`. Every feature that treats a weight's state as it treats the weight starts from here.

For a weight of shape (100, 8), these arrays would be described so:

    Adam's mu           (100, 8)       axes (0, 1)
    a sum for each row  (100,)         axes (0,)
    Adafactor's column  (8,)           axes (1,)
    L-BFGS's memory     (10, 100, 8)   axes (None, 0, 1)
    a count             ()             axes (), and no weight
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from optaxx._dtypes import shape_of
from optaxx._state import base, probing, search
from optaxx._state.classes import Quantized
from optaxx._state.traits import Holds
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves
from optaxx._types import Shape, T, Tree

AxisMap: TypeAlias = tuple[int | None, ...]
"""For each axis of an array, the axis of its weight that it runs along, or `None`."""


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of a state.

    Attributes:
        path: Where it is in the whole state.
        shape: Its shape.
        field: The field that it is in.
        holds: What that field holds.
        weight: The place of its weight in `Leaves(params)`, or `None` if it has no one weight.
        axes: Which of its axes are that weight's. It is `None` if that cannot be told, as when the
            array joins several axes or several weights. A caller that needs to know must refuse.
    """

    path: paths.Path
    shape: Shape
    field: search.Field
    holds: Holds
    weight: int | None
    axes: AxisMap | None

    @property
    def name(self) -> str:
        return paths.dotted(self.path)

    @property
    def is_in_int8_field(self) -> bool:
        return isinstance(self.field.tree, Quantized)

    def along(self, weight_axis: int) -> list[int]:
        """Returns the array's axes that are known to run along one axis of its weight."""
        return [own for own, axis in enumerate(self.axes or ()) if axis == weight_axis]

    def leading_axes(self) -> int:
        """Returns how many of the array's first axes are known to be the first of its weight."""
        axes = self.axes or ()
        count = 0
        while count < len(axes) and axes[count] == count:
            count += 1
        return count

    def split_as(self, spec: Sequence[T], unsplit: T) -> list[T]:
        """Returns an entry for each of the array's axes, from one for each of its weight's."""
        entries = [unsplit] * len(self.shape)
        for weight_axis, entry in enumerate(spec):
            for own in self.along(weight_axis)[:1]:  # A mesh axis can split only one dimension.
                entries[own] = entry
        return entries


def describe(
    state: Tree, init: probing.Init, weights: Leaves, only: Collection[int] | None = None
) -> list[Part]:
    """Returns a `Part` for each leaf of a state, in their order.

    Args:
        state: What `init` gave for these weights, or a later state.
        init: The transformation's `init`.
        weights: The parameters.
        only: The places of the weights that the caller asks about. By default it is all of them.
            The state of the others is then described only as far as its paths and shapes tell.
    """
    shapes = [shape_of(weight) for weight in weights]
    parts = _as_declared(state, weights.names, shapes)
    if all(part.axes is not None for part in parts):
        return parts

    chosen = range(len(shapes)) if only is None else only
    growth = probing.with_longer_axes(init, weights, chosen)
    for j, part in enumerate(parts):
        if part.axes is None:
            probed = _as_probed(part, growth, shapes, chosen)
            parts[j] = probed or _by_shape(part, growth, shapes, chosen)
    return parts


def _as_declared(state: Tree, names: Sequence[str], shapes: Sequence[Shape]) -> list[Part]:
    """Returns what the states say, and what the paths say. The axes of the rest are `None`."""
    places = {name: i for i, name in enumerate(names)}
    whole_paths = (path for path, _ in paths.arrays(state))
    parts = []
    for field in search.fields(state):
        holds = search.holds(field.state, field.name)
        arrays = dict(paths.arrays(field.tree))
        owners = {} if holds is Holds.SHARED else _weights_by_path(list(arrays), places)

        for path, array in arrays.items():
            shape = shape_of(array)
            weight = owners.get(path)
            if holds is Holds.UNKNOWN and not path and not shape:
                weight = None  # A count has the same path as the state of a lone weight.

            is_scale = isinstance(field.tree, Quantized) and path[0] == "scales"
            has_first_axes = base.is_ours(field.state) or is_scale
            axes = None
            if holds is Holds.SHARED or not shape:
                axes = (None,) * len(shape)
            elif has_first_axes and weight is not None and shape == shapes[weight][: len(shape)]:
                axes = tuple(range(len(shape)))
            parts.append(Part(next(whole_paths), shape, field, holds, weight, axes))
    return parts


def _weights_by_path(
    candidates: Sequence[paths.Path], places: Mapping[str, int], depth: int = 0
) -> dict[paths.Path, int]:
    """Finds the outermost subtrees that mirror the parameters, and gives each leaf its weight."""
    names = {path: paths.dotted(path[depth:]) for path in candidates}
    if all(name in places for name in names.values()):
        return {path: places[name] for path, name in names.items()}

    subtrees = collections.defaultdict(list)
    for path in candidates:
        if len(path) > depth:
            subtrees[path[depth]].append(path)
    found = {}
    for subtree in subtrees.values():
        found |= _weights_by_path(subtree, places, depth + 1)
    return found


def _as_probed(
    part: Part, growth: probing.Growth, shapes: Sequence[Shape], chosen: Collection[int]
) -> Part | None:
    """Returns the part with the weight and the axes that it grew with, if those are clear.

    Say the probe grew a weight from (100, 8) to (103, 10). An array that grew from (5, 8) to
    (5, 10) then belongs to that weight, and has the axes `(None, 1)`.
    """
    probed = growth.arrays.get(part.path)
    if probed is None or len(probed.shape) != len(part.shape):
        return None

    grown = {}  # By the array's own axis.
    for own, lengths in enumerate(zip(part.shape, probed.shape, strict=True)):
        if lengths in growth.axes:
            grown[own] = growth.axes[lengths]
        elif lengths[0] != lengths[1]:
            return None
    weights = {weight for weight, _ in grown.values()}
    was_left_out = not weights and part.weight is not None and part.weight not in chosen
    if len(weights) > 1 or was_left_out:
        return None

    weight = weights.pop() if weights else part.weight
    has_its_shape = bool(grown) and weight is not None and part.shape == shapes[weight]
    axes = []
    for own, length in enumerate(part.shape):
        if own in grown:
            axes.append(grown[own].axis)
        else:  # An axis of length 1 is not grown.
            axes.append(own if has_its_shape and length == 1 else None)
    return dataclasses.replace(part, weight=weight, axes=tuple(axes))


def _by_shape(
    part: Part, growth: probing.Growth, shapes: Sequence[Shape], chosen: Collection[int]
) -> Part:
    """Describes a part of which the probe says nothing, as when a rule goes by a weight's size."""
    if part.weight is not None:
        return dataclasses.replace(part, axes=_by_lengths(part.shape, shapes[part.weight]))
    shares_a_length = any(set(part.shape) & set(shapes[i]) for i in chosen)
    may_be_a_weights = shares_a_length or part.path in growth.arrays
    return part if may_be_a_weights else dataclasses.replace(part, axes=(None,) * len(part.shape))


def _by_lengths(shape: Shape, weight_shape: Shape) -> AxisMap | None:
    """Returns the axes that the lengths alone point to, or `None` if they leave a choice."""
    if shape == weight_shape:
        return tuple(range(len(shape)))
    axes = []
    for length in shape:
        if length == 1 or length not in weight_shape:
            axes.append(None)
        elif weight_shape.count(length) == 1:
            axes.append(weight_shape.index(length))
        else:
            return None
    return tuple(axes)
