"""The names of an export, taken apart, so that arrays can be found by state and by weight."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from optaxx._state.classes import Quantized
from optaxx._types import Shape
from optaxx.interop._arrays import tensor_shape


class StateName(NamedTuple):
    """One state in a chain."""

    scope: str  # The labels of the groups around it, each with a slash.
    kind: str  # Such as `Adam`, or `Adam#2` for the second of that class in its group.

    @property
    def class_name(self) -> str:
        return self.kind.partition("#")[0]

    @property
    def number(self) -> int:
        digits = self.kind.partition("#")[2]
        return int(digits) if digits.isdigit() else 1

    def name(self, field: str, path: str = "") -> str:
        return f"{self.scope}{self.kind}.{field}/{path}".rstrip("/.")


ValueNames: TypeAlias = dict[str, str]
"""The names that hold one value. The key is "", or for int8 state "codes" and "scales"."""
Index: TypeAlias = dict[StateName, dict[str, dict[str, ValueNames]]]
"""By state, then by the weight's path, and then by field. What no weight owns has the path ""."""


def parse(name: str) -> tuple[StateName, str, str]:
    """Returns a name's state, field and path."""
    parts = re.fullmatch(r"((?:[^/]*/)*?)([A-Z]\w*(?:#\d+)?)\.(\w+)(?:/(.*))?", name)
    scope, kind, field, path = parts.groups("") if parts else ("", name, "", "")
    return StateName(scope, kind), field, path


def index(names: Iterable[str]) -> Index:
    """Sorts the names of an export by state, weight and field."""
    parsed = {name: parse(name) for name in names}

    # A field is in int8 if all its paths start with "codes" or "scales".
    first_words = collections.defaultdict(set)
    for state, field, path in parsed.values():
        first_words[state, field].add(path.partition(".")[0])

    found: Index = {}
    for name, (state, field, path) in parsed.items():
        part = ""
        if first_words[state, field] <= set(Quantized._fields):
            part, _, path = path.partition(".")
        by_field = found.setdefault(state, {}).setdefault(path, {})
        by_field.setdefault(field, {})[part] = name
    return found


def shapes(arrays: Mapping[str, object]) -> dict[tuple[str, str, str], Shape]:
    """Returns the shapes of the weights' arrays, by kind of state, field and path."""
    found = {}
    for state, by_path in index(arrays).items():
        for path in filter(None, by_path):
            for field, names in by_path[path].items():
                found[state.kind, field, path] = tensor_shape(arrays[names[min(names)]])
    return found
