"""Refusing a link of ours that is on the wrong side of the learning rate.

A bare `optax.chain` shows its state to none of its links. But each link gets the very arrays that
the last one returned. So the rate leaves a note on its updates, and the links that could spoil them
look for one:

    scale_by_adamax  ->  scale_by_learning_rate  ->  clip_by_norm     ->  add_decay
                         leaves a note               passes it on         finds it, and raises

Every link and wrapper of ours passes notes on, by the path of their leaf. A stock link returns new
arrays and so ends a note. It should, since it may have turned the sign back.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax

from optaxx._state.checks import origins
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree

S = TypeVar("S")

_ORDER = "The order is: a clip, the rule, decay, a trust ratio, and last the learning rate."
_HAS_ITS_RATE = (
    "An optimizer such as adamax(1e-3) ends in its rate, and scale_by_adamax() has none."
)


class Made(NamedTuple):
    """What is known of one leaf's update."""

    has_rate: bool = False  # A rate other than 1 has set its size.
    descends: bool = False  # Its sign has been turned.
    is_rounded: bool = False  # It takes a half-precision weight exactly to its next value.
    final_for: str | None = None  # A transformation that counts on its being applied as it is.


_NOTES = origins.Notes[Made]()


def known(leaf: Tree) -> Made:
    return _NOTES.get(leaf) or Made()


def note(leaf: Tree, made: Made) -> None:
    _NOTES.put(leaf, made)


def note_final(name: str, leaves: Iterable[Tree], *, is_rounded: bool = False) -> None:
    for leaf in leaves:
        note(leaf, Made(is_rounded=is_rounded or known(leaf).is_rounded, final_for=name))


def check_rule(link: str, leaves: Leaves, among: Sequence[bool] | None = None) -> None:
    """Checks a link whose result does not grow with what it is given."""
    for name, made in _noted(link, leaves, among):
        if made.has_rate:
            raise ValueError(
                f"{link} comes after the learning rate of {name!r}, and would cancel it. {_ORDER} "
                + _HAS_ITS_RATE
            )
    check_change(link, leaves, among)


def check_decay(leaves: Leaves, among: Sequence[bool]) -> None:
    for name, made in _noted("add_decay", leaves, among):
        if made.descends:
            raise ValueError(
                f"Decay comes after the learning rate of {name!r}, and would grow the weights. "
                f"{_ORDER} Our optimizers take weight_decay=."
            )


def check_rate(link: str, leaves: Leaves, *, flips_sign: bool) -> None:
    for name, made in _noted(link, leaves):
        if made.descends and flips_sign:
            raise ValueError(
                f"{link} is the second learning rate of {name!r}, and the two minus signs would "
                f"go uphill. {_ORDER} {_HAS_ITS_RATE} For a further factor, use "
                "scale_by_learning_rate(factor, flip_sign=False)."
            )


def check_change(link: str, leaves: Leaves, among: Sequence[bool] | None = None) -> None:
    """Checks a link that may follow a rate, such as a clip, momentum or a plateau."""
    for name, made in _noted(link, leaves, among):
        if made.is_rounded and leaves.params is not None:
            raise spoilt_rounding(link, name)


def spoilt_rounding(link: str, name: str) -> ValueError:
    return ValueError(
        f"{link} comes after the learning rate, which has already rounded the step of the "
        f"half-precision weight {name!r}. Small steps would be lost. Wrap the whole chain in "
        "stochastic_rounding or master_weights, or put this link before the rate."
    )


def _noted(
    link: str, leaves: Leaves, among: Sequence[bool] | None = None
) -> Iterator[tuple[str, Made]]:
    """Yields each note on the leaves that a link is about to change. No final one may be."""
    for i, leaf in enumerate(leaves):
        made = _NOTES.get(leaf)
        if made is None or (among is not None and not among[i]):
            continue
        if made.final_for is not None:
            place = "before" if made.final_for.startswith("deferred") else "inside"
            raise ValueError(
                f"{link} would change the update of {leaves.names[i]!r}, which {made.final_for} "
                f"takes to be final. Put it {place} {made.final_for}."
            )
        yield leaves.names[i], made


class Update(Protocol[S]):
    def __call__(
        self, updates: Tree, state: S, params: Tree = None, **extra: object
    ) -> tuple[Tree, S]: ...


@dataclasses.dataclass
class _Call:
    """The notes in one call of a transformation of ours."""

    given: Mapping[paths.Path, Made]
    from_inner: dict[paths.Path, Made] | None = None


_CALL = contextvars.ContextVar[_Call | None]("the innermost call", default=None)


def passing_notes_on(update: Update[S]) -> Update[S]:
    """Gives the results of `update` the notes of its inner results, or else of its arguments."""

    def update_with_notes(
        updates: Tree, state: S, params: Tree = None, **extra: object
    ) -> tuple[Tree, S]:
        call = _Call(_read(updates))
        token = _CALL.set(call)
        try:
            out, state = update(updates, state, params, **extra)
        finally:
            _CALL.reset(token)
        _write(out, call.given if call.from_inner is None else call.from_inner)
        return out, state

    return update_with_notes


def passing_notes_in(update: Callable[..., tuple[Tree, S]]) -> Update[S]:
    """Gives an inner `update` its wrapper's notes, and hands back those on its results."""

    def inner_update(
        updates: Tree, state: S, params: Tree = None, **extra: object
    ) -> tuple[Tree, S]:
        call = _CALL.get() or _Call({})
        _write(updates, call.given)
        out, state = update(updates, state, params, **extra)
        call.from_inner = (call.from_inner or {}) | _read(out)
        return out, state

    return inner_update


def _read(tree: Tree) -> dict[paths.Path, Made]:
    if not any(map(_NOTES.get, jax.tree.leaves(tree, is_leaf=paths.is_leaf))):
        return {}  # Paths take longer to find.
    notes = {path: _NOTES.get(leaf) for path, leaf in paths.arrays(tree)}
    return {path: made for path, made in notes.items() if made is not None}


def _write(tree: Tree, notes: Mapping[paths.Path, Made]) -> None:
    for path, leaf in paths.arrays(tree) if notes else ():
        if path in notes and _NOTES.get(leaf) is None:
            note(leaf, notes[path])
