"""Pairing our moments with the keys of another framework."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from optaxx._trees import paths
from optaxx._trees.masks import Mask
from optaxx._types import Shape, Tree
from optaxx.interop import _moments, _paddle, _steps, _torch
from optaxx.interop._arrays import named_array, tensor_shape, with_axes_of
from optaxx.interop._conventions import CONVENTIONS, MAY_LACK_A_COUNT, MOMENTS, ROW_WISE, owner
from optaxx.interop._layouts import Arrays, Convert, Rearranging, Renaming
from optaxx.interop._moments import Moments
from optaxx.interop._steps import Betas
from optaxx.interop._theirs import Names, Saved, Settings, Theirs


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that mean the same in both directions."""

    names: Names
    transpose: Mask
    layout: Convert | None
    weights: Settings | None
    rule: str | None
    betas: Betas
    momentum: float | None


class TheirSlot(NamedTuple):
    """What one of their keys holds."""

    name: str  # Of their parameter.
    slot: str
    moments: Moments  # Of a parameter of ours that it goes to.


class Match(NamedTuple):
    theirs: Theirs
    layout: Renaming | Rearranging
    ours: dict[str, Moments]  # By path.
    expected: dict[str, TheirSlot]  # Every key that they should have.

    def shape(self, slot: TheirSlot) -> Shape:
        """Returns the shape of one of their moments."""
        shape = self.layout.shapes[slot.name]
        return shape[: self._row_axes(slot)] if slot.moments.rule == ROW_WISE else shape

    def to_theirs(self, ours: Arrays) -> Arrays:
        """Returns one slot, by their names."""
        shapes = {path: x.shape for path, x in self.ours.items() if x.rule == ROW_WISE}
        return _by_rows(self.layout.to_theirs, ours, shapes, self._row_wise())

    def to_ours(self, theirs: Arrays) -> Arrays:
        """Returns one slot, by our paths."""
        shapes = {name: self.layout.shapes[name] for name in self._row_wise()}
        row_wise = {path: x.first.ndim for path, x in self.ours.items() if x.rule == ROW_WISE}
        return _by_rows(self.layout.to_ours, theirs, shapes, row_wise)

    def _row_wise(self) -> dict[str, int]:
        """Returns the number of axes of each of their sums that has one number a row."""
        slots = [x for x in self.expected.values() if x.moments.rule == ROW_WISE]
        return {slot.name: self._row_axes(slot) for slot in slots}

    def _row_axes(self, slot: TheirSlot) -> int:
        is_the_same_stack = self.layout.shapes[slot.name] == slot.moments.shape
        return slot.moments.first.ndim if is_the_same_stack else 1


def _by_rows(
    move: Callable[[Arrays], Arrays],
    given: Arrays,
    shapes: dict[str, Shape],
    results: dict[str, int],
) -> Arrays:
    """Returns `move(given)`, where those in `shapes` and in `results` have one number a row.

    With each name in `results` comes the number of axes that count its rows.
    """
    whole = dict(given)
    for name in shapes.keys() & given.keys():
        whole[name] = with_axes_of(given[name], shapes[name])
    out = move(whole)

    for name in results.keys() & out.keys():
        out[name] = with_axes_of(out[name], out[name].shape[: results[name]])
        if out[name].ndim > results[name]:
            raise ValueError(
                f"{name!r} has one sum for each row, so transpose and layout must keep its rows."
            )
    return out


def match(
    saved: Saved, opt_state: Tree, params: Tree, convention: str, options: Options, *, strict: bool
) -> Match:
    """Reads their state or template, and says where each of our moments is in it."""
    theirs = _read(saved, convention, options.names)
    weights = paths.named(params)
    ours = _moments.find(opt_state, weights, options.rule, options.betas, options.momentum)
    for path, moments in ours.items():
        _require_held(convention, path, moments)
    layout = _layout(theirs, convention, params, ours, options, strict=strict)
    left_out = [path for path in ours if path not in layout.sources]
    if strict and left_out:
        raise ValueError(f"layout gives no {paths.preview(left_out)}.")

    expected = {}
    for path, moments in ours.items():
        for name in layout.sources.get(path, ()):
            for slot, pattern in CONVENTIONS[convention][moments.rule].items():
                key = pattern.format(name)
                is_optional = slot == "count" and moments.rule in MAY_LACK_A_COUNT
                if key in theirs.arrays or not is_optional:
                    expected[key] = TheirSlot(name, slot, moments)

    # TorchRec's `RowWiseAdagrad` keeps its sums as a column.
    arrays = dict(theirs.arrays)
    for key in expected.keys() & arrays.keys():
        if expected[key].moments.rule == ROW_WISE and tensor_shape(arrays[key])[1:] == (1,):
            arrays[key] = named_array(key, arrays[key])[:, 0]
    return Match(dataclasses.replace(theirs, arrays=arrays), layout, ours, expected)


def saved_counts(found: Match) -> dict[str, int | None]:
    """Returns the step that each of their counts or powers shows, or `None` if it has been lost."""
    counts = {}
    for key, (_, slot, moments) in found.expected.items():
        if slot not in MOMENTS and key in found.theirs.arrays:
            saved = named_array(key, found.theirs.arrays[key])
            counts[key] = _steps.decode(slot, key, saved, moments.betas)
    return counts


def misshapen(key: str, got: Shape, wanted: Shape) -> str:
    """Returns the end of a line for `require_fit`."""
    hint = " (see transpose)" if len(got) == 2 and got[::-1] == wanted else ""
    return f"{key}{list(got)}, not float{list(wanted)}{hint}"


def _read(saved: Saved, convention: str, names: Names) -> Theirs:
    if convention == "torch":
        theirs = _torch.read(saved, names)
    elif isinstance(saved, Mapping):
        theirs = _paddle.read(saved) if convention == "paddle" else Theirs(saved)
    else:
        raise TypeError(f"A state of {convention} must be a mapping, got {type(saved).__name__}.")
    if isinstance(names, Sequence) and not theirs.groups:
        raise TypeError("names must be a mapping here. A list fits only a PyTorch state_dict.")
    return theirs


def _require_held(convention: str, path: str, moments: Moments) -> None:
    arrays = moments.arrays.values()
    if moments.rule not in CONVENTIONS[convention]:
        raise ValueError(
            f"The convention for {convention} has no {moments.rule}, which {path!r} uses."
        )
    if any(map(jnp.iscomplexobj, arrays)):
        raise ValueError(
            f"{path!r} is complex. Its moments mean something else in {convention}, which takes "
            "the real and the imaginary part as two weights."
        )


def _layout(
    theirs: Theirs,
    convention: str,
    params: Tree,
    ours: dict[str, Moments],
    options: Options,
    *,
    strict: bool,
) -> Renaming | Rearranging:
    """Returns the way from their parameters to ours that the user's keywords describe."""
    shapes = _their_shapes(theirs, convention, options.weights or {})
    names = options.names

    if options.layout is not None:
        # A list of names only labels an optimizer's numbered parameters, and renames nothing.
        if options.transpose is not None or not isinstance(names, Sequence | None):
            raise ValueError("layout takes the place of transpose, and of names that are renamed.")
        rules = {path: moments.rule for path, moments in ours.items()}
        return Rearranging(params, options.layout, shapes, rules)

    squares = [path for path, moments in ours.items() if _is_square(moments.shape)]
    if squares and options.transpose is None:
        raise ValueError(
            f"No shape shows which way round they store the square {paths.preview(squares)}. Pass "
            "layout=, or transpose= with a mask of the matrices to turn, or False for none. "
            "PyTorch's Linear is the transpose of Flax's Dense."
        )

    if callable(names):
        known = [name for group in theirs.groups for name in group.names] + list(shapes)
        if not known:
            raise ValueError("A function as names needs their names: pass like= or weights=.")
        renamed = {name: names(name) for name in known}
    elif isinstance(names, Sequence):
        renamed = {label: label for label in names}
    else:
        renamed = names or {}

    if callable(names) or not strict:  # A function also names leaves that are not parameters.
        weights = paths.named(params)
        renamed = {name: path for name, path in renamed.items() if path in weights}
    return Renaming(params, renamed, options.transpose)


def _is_square(shape: Shape) -> bool:
    """Whether it is the shape of a square matrix, or of a stack of them."""
    return len(shape) in (2, 3) and shape[-1] == shape[-2] > 1


def _their_shapes(theirs: Theirs, convention: str, weights: Settings) -> dict[str, Shape]:
    """Returns the shape of each of their parameters that has a moment or is among the weights."""
    shapes = {}
    for key, array in theirs.arrays.items():
        name, slot = owner(convention, str(key)) or ("", "")
        if slot in MOMENTS:
            shapes[name] = tensor_shape(array)
    for name, weight in weights.items():
        shapes[name] = tensor_shape(weight)
    return shapes
