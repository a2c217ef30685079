"""What the user must be told about a move, and the fitting of arrays that have changed."""

import collections
from collections.abc import Iterable

import numpy as np

from optaxx._types import Shape
from optaxx._warnings import warn
from optaxx.interop._names import parse


class Report:
    """Collects what a move would not carry over. That is an error if it is `strict`."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self._notices: list[str] = []
        self._changes: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def say(self, notice: str, *, may_be_accepted: bool = False) -> None:
        """Notes a problem. It `may_be_accepted` if `strict=False` can still give the right run."""
        if may_be_accepted and self.strict:
            notice += " To accept that, pass strict=False."
        self._notices.append(notice)

    def changed(self, how: str, name: str) -> None:
        """Notes that one array is not restored as it was saved."""
        self._changes[how][name] = None

    def fit(self, name: str, saved: np.ndarray | None, fresh: np.ndarray) -> np.ndarray:
        """Returns as much of `saved` as fits, and the rest from `fresh`. See `can_resize`."""
        if saved is None:
            self.changed("started afresh", name)
            return fresh
        if saved.dtype != fresh.dtype:
            self.changed(f"cast from {saved.dtype} to {fresh.dtype}", name)
        for axis in np.flatnonzero(np.not_equal(saved.shape, fresh.shape)):
            old = saved.shape[axis]
            new = fresh.shape[axis]
            rest = "the new ones start afresh" if new > old else "the others are dropped"
            self.changed(f"resized from {old} to {new} entries on axis {axis}; {rest}", name)
        out = np.array(fresh)
        shared = tuple(map(slice, map(min, saved.shape, fresh.shape)))
        out[shared] = saved[shared]
        return out

    def close(self) -> None:
        """Gives one error or one warning, if there is anything to tell."""
        kinds = sorted(self._changes, key=lambda how: how != "dropped")  # A loss comes first.
        lines = [f"{how}: {_by_parameter(self._changes[how])}" for how in kinds]
        changes = ["\n  ".join(["The state differs from the saved one:", *lines])] if lines else []
        text = "\n".join([*changes, *dict.fromkeys(self._notices)])
        if text and self.strict:
            raise ValueError(text)
        if text:
            warn(text)


def can_resize(old: Shape, new: Shape) -> bool:
    """Whether they differ by no more than the length of one axis."""
    return len(old) == len(new) and bool(np.not_equal(old, new).sum() <= 1)


def _by_parameter(names: Iterable[str]) -> str:
    """Names such as `Adam.mu/bias`, with each parameter's path given once."""
    fields = collections.defaultdict(list)
    alone = []
    paths = collections.defaultdict(list)
    for name in names:
        owner, field, path = parse(name)
        if path:
            fields[path].append(owner.name(field))
        else:
            alone.append(name)
    for path, own in fields.items():
        paths[", ".join(own)].append(repr(path))
    groups = [f"{', '.join(these)} in {own}" for own, these in paths.items()]
    return "; ".join(filter(None, [", ".join(alone), *groups]))
