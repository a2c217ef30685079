"""The names of an export, taken apart, so that arrays can be found by state and by weight."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from optaxx._state.classes import Quantized


class Owner(NamedTuple):
    """One state in a chain."""

    scope: str  # The labels of the groups around it, each with a slash.
    kind: str

    def name(self, field: str, path: str = "") -> str:
        return f"{self.scope}{self.kind}.{field}/{path}".rstrip("/.")


Names: TypeAlias = dict[str, str]
"""The names that hold one value. The key is "", or for int8 state "codes" and "scales"."""
Index: TypeAlias = dict[Owner, dict[str, dict[str, Names]]]
"""By state, then by the weight's path, and then by field. What no weight owns has the path ""."""


def parse(name: str) -> tuple[Owner, str, str]:
    """A name's state, field and path."""
    parts = re.fullmatch(r"((?:[^/]*/)*?)([A-Z]\w*(?:#\d+)?)\.(\w+)(?:/(.*))?", name)
    scope, kind, field, path = parts.groups("") if parts else ("", name, "", "")
    return Owner(scope, kind), field, path


def index(names: Iterable[str]) -> Index:
    parsed = {name: parse(name) for name in names}
    firsts = collections.defaultdict(set)
    for owner, field, path in parsed.values():
        firsts[owner, field].add(path.partition(".")[0])
    out: Index = {}
    for name, (owner, field, path) in parsed.items():
        is_int8 = firsts[owner, field] <= {*Quantized._fields}
        part, _, weight = path.partition(".") if is_int8 else ("", "", path)
        out.setdefault(owner, {}).setdefault(weight, {}).setdefault(field, {})[part] = name
    return out
