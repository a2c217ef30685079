"""What the user must be told about a move, and the fitting of arrays that have changed."""

import collections
import re

import jax.numpy as jnp
import numpy as np


class Report:
    """Collects warnings, for the public function to give when nothing has gone wrong."""

    def __init__(self) -> None:
        self._notices: list[str] = []
        self._changes: dict[str, list[str]] = collections.defaultdict(list)

    def say(self, notice: str) -> None:
        self._notices.append(notice)

    def changed(self, how: str, name: str) -> None:
        """Notes that one array is not restored as it was saved."""
        self._changes[how].append(name)

    def fit(self, name: str, saved: np.ndarray | None, fresh: np.ndarray) -> np.ndarray:
        """As much of `saved` as fits, and the rest from `fresh`. One axis may have changed."""
        if saved is None:
            self.changed("started afresh", name)
            return fresh
        axes = [i for i, (a, b) in enumerate(zip(saved.shape, fresh.shape, strict=False)) if a != b]
        floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (saved, fresh))
        if saved.ndim != fresh.ndim or len(axes) > 1 or not (floats or saved.dtype == fresh.dtype):
            self.changed("started afresh, since what was saved has another shape or type", name)
            return fresh
        if saved.dtype != fresh.dtype:
            self.changed(f"cast from {saved.dtype} to {fresh.dtype}", name)
        for axis in axes:
            old, new = saved.shape[axis], fresh.shape[axis]
            rest = "the new ones start afresh" if new > old else "the others are dropped"
            self.changed(f"resized from {old} to {new} entries on axis {axis}; {rest}", name)
        out, shared = np.array(fresh), tuple(map(slice, map(min, saved.shape, fresh.shape)))
        out[shared] = saved[shared]
        return out

    def warnings(self) -> list[str]:
        lines = [f"{how}: {_by_parameter(names)}" for how, names in self._changes.items()]
        changes = ["\n  ".join(["The state differs from the saved one:", *lines])] if lines else []
        return [*changes, *dict.fromkeys(self._notices)]


def _by_parameter(names: list[str]) -> str:
    """Names such as `Adam.mu/bias`, with each parameter's path given once."""
    fields, alone, paths = collections.defaultdict(list), [], collections.defaultdict(list)
    for name in names:
        if parts := re.fullmatch(r"(.*?[A-Z][\w#]*\.\w+)/(.+)", name):
            fields[parts[2]].append(parts[1])
        else:
            alone.append(name)
    for path, own in fields.items():
        paths[", ".join(own)].append(repr(path))
    groups = [f"{', '.join(these)} in {own}" for own, these in paths.items()]
    return "; ".join(filter(None, [", ".join(alone), *groups]))
