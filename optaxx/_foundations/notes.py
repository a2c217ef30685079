"""Notes that travel on a state, between a wrapper and the rules of ours inside it.

A keyword would reach every transformation in a chain, and users' callbacks too. A state
reaches only the transformation that made it. So a wrapper with something to say attaches a
note to each state of ours, and the rule may attach one to the state that it returns.

A note is an attribute, not a field: the state's type, fields and tree structure stay as
they are. Whatever rebuilds the state, such as `jit`, `lax.cond` or a `tree.map`, loses the
note. Notes therefore only ever save work, and a wrapper must be right without an answer.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar, cast

from optaxx._foundations import display
from optaxx._foundations.traits import Traits
from optaxx._foundations.types import T

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Note = TypeVar("Note")


class State(tuple[object, ...]):
    """The base of our states. Unlike a plain named tuple, it has room for notes."""

    _fields: tuple[str, ...]

    def traits(self) -> Traits:
        raise NotImplementedError


def state(fields: type[T]) -> type[T]:
    """Makes a `State` of a named tuple that has a `traits` method."""
    namespace = {"__module__": fields.__module__, "__repr__": display.brief}
    bases = (cast(type, fields), State)
    return cast(type[T], type(fields.__name__, bases, namespace))


def is_ours(x: object) -> "TypeIs[State]":
    return isinstance(x, State)


def attach(state: T, note: object) -> T:
    """A copy of `state` with one more note. It replaces any other of the same type."""
    copy = with_fields(state, cast(State, state))
    setattr(copy, type(note).__name__, note)
    return copy


def rebuilt(state: T, fields: Iterable[object]) -> T:
    """A named tuple of the same type with other fields, and no notes."""
    return type(state)(*fields)


def with_fields(state: T, fields: Iterable[object]) -> T:
    """A state of the same type and with the same notes."""
    copy = rebuilt(state, fields)
    vars(copy).update(vars(state))
    return copy


def read(state: object, kind: type[Note]) -> Note | None:
    """The note of this type, if the state has one."""
    return getattr(state, kind.__name__, None)
