"""How another framework's parameters become ours: by name, or by a function of their arrays.

Their arrays go by name, and ours by path. Either kind of layout has the `shapes` of their
parameters, and as `sources`, the names that each path takes entries from.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from optaxx._trees import masks, paths
from optaxx._trees.masks import Mask
from optaxx._types import Shape, Tree

Arrays: TypeAlias = dict[str, np.ndarray]
Convert: TypeAlias = Callable[[Arrays], Tree]


class Renaming:
    """Each of their parameters is one of ours, perhaps transposed."""

    def __init__(self, params: Tree, names: Mapping[str, str], transpose: Mask) -> None:
        weights = paths.named(params)
        name_of = {path: name for name, path in names.items()}
        unknown = [path for path in name_of if path not in weights]
        if unknown:
            raise ValueError(
                f"names has {paths.preview(unknown)}, but the paths are {paths.preview(weights)}."
            )
        self._paths = {name_of.get(path, path): path for path in weights}
        if len(self._paths) < len(weights) or len(name_of) < len(names):
            raise ValueError("names must pair each of their parameters with one of ours.")

        flags = masks.select("transpose", False if transpose is None else transpose, params)
        selected = itertools.compress(paths.flatten(params), flags)
        self._flipped = {paths.dotted(path) for path, _ in selected}
        too_deep = [path for path in sorted(self._flipped) if np.ndim(weights[path]) > 2]
        if too_deep:
            raise ValueError(
                f"transpose is for matrices, but selects {paths.preview(too_deep)}. Use layout."
            )

        self.sources = {}
        self.shapes = {}
        for name, path in self._paths.items():
            shape = np.shape(weights[path])
            self.sources[path] = [name]
            self.shapes[name] = shape[::-1] if path in self._flipped else shape

    def to_ours(self, theirs: Arrays) -> Arrays:
        by_path = {self._paths[name]: x for name, x in theirs.items()}
        return {path: self._turned(path, x) for path, x in by_path.items()}

    def to_theirs(self, ours: Arrays) -> Arrays:
        return {self.sources[path][0]: self._turned(path, x) for path, x in ours.items()}

    def _turned(self, path: str, x: np.ndarray) -> np.ndarray:
        return x.T if path in self._flipped else x


class Rearranging:
    """A function rearranges their entries. Run on the entries' numbers, it shows the way back."""

    def __init__(
        self, params: Tree, convert: Convert, shapes: dict[str, Shape], rules: Mapping[str, str]
    ) -> None:
        """`rules` has the rule of each of our parameters that has moments."""
        ends = np.cumsum([0, *map(math.prod, shapes.values())])
        self.shapes = shapes
        self._size = int(ends[-1])
        self._spans = dict(zip(shapes, map(slice, ends, ends[1:]), strict=True))
        numbers = np.arange(self._size, dtype=np.int32 if self._size < 2**31 else np.int64)
        try:
            converted = paths.named(convert(self._split(numbers, list(shapes))))
        except KeyError as error:
            raise ValueError(
                f"layout asks for {error}, but the known parameters are "
                f"[{paths.preview(shapes)}]. Pass weights=, with all their parameters by name."
            ) from error
        self._numbers = {path: np.asarray(x) for path, x in converted.items() if path in rules}

        weights = paths.named(params)
        names = list(shapes)
        self.sources = {}
        # For each rule: which of their entries it takes, and how many it takes of each parameter.
        is_taken = collections.defaultdict(lambda: np.zeros(self._size, bool))
        taken_counts = collections.defaultdict(collections.Counter)
        for path, x in self._numbers.items():
            self._require_moved(path, x, np.shape(weights[path]))
            counts = np.bincount(np.searchsorted(ends[1:], x.ravel(), "right"))
            taken = {names[i]: counts[i] for i in np.flatnonzero(counts)}
            self.sources[path] = list(taken)
            taken_counts[rules[path]].update(taken)
            is_taken[rules[path]][x] = True

        for rule, taken in taken_counts.items():
            for name, flags in self._split(is_taken[rule], list(taken)).items():
                if taken[name] != flags.size or not flags.all():
                    raise ValueError(
                        f"layout must give each entry of {name!r} to exactly one weight, and all "
                        "of those must be trained by the same rule."
                    )

    def _require_moved(self, path: str, numbers: np.ndarray, shape: Shape) -> None:
        if numbers.dtype.kind != "i" or not ((numbers >= 0) & (numbers < self._size)).all():
            raise ValueError(f"layout may only move entries, but casts or computes {path!r}.")
        if numbers.shape != shape:
            raise ValueError(
                f"layout gives {path!r} the shape {numbers.shape}, but the parameter has the shape "
                f"{shape}."
            )

    def to_ours(self, theirs: Arrays) -> Arrays:
        flat = np.zeros(self._size, np.result_type(np.float32, *theirs.values()))
        for name, x in theirs.items():
            flat[self._spans[name]] = x.ravel()
        whole = (path for path, names in self.sources.items() if theirs.keys() >= {*names})
        return {path: flat[self._numbers[path]] for path in whole}

    def to_theirs(self, ours: Arrays) -> Arrays:
        flat = np.zeros(self._size, np.result_type(np.float32, *ours.values()))
        for path, x in ours.items():
            flat[self._numbers[path]] = x
        return self._split(flat, [name for path in ours for name in self.sources[path]])

    def _split(self, flat: np.ndarray, names: list[str]) -> Arrays:
        return {name: flat[self._spans[name]].reshape(self.shapes[name]) for name in names}
