"""The one way in which a hint gets from a wrapper to the rules inside it.

A keyword of `update` would reach every link of a chain, and users' callbacks too. So a wrapper
opens a `with` block around its call, and says what it knows about the objects that it passes in:

    with SQUARES.holding([(gradient, square)]):     # In the wrapper.
        inner.update(gradient, state)

    SQUARES.get(gradient)                           # In a rule: `square`, or `None`.

A fact holds for that very object. An array that a link in between has changed is another object,
and so is anything that has crossed a `jit` or a `cond`. Nothing is known of it, so a fact is never
stale, but it may be missing. Both sides must then give the same result, only more slowly.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic

from jax.extend.core import get_opaque_trace_state

from optaxx._types import T


class Hint(Generic[T]):
    """One kind of fact about objects, for the length of a `with` block.

    Args:
        name: What the facts are.
        answered: Whether a rule leaves arrays in the fact, for the wrapper to find. Such a fact is
            hidden from a rule that is traced apart, as in a `cond` that closes over its state,
            since that rule's arrays would outlive their trace.
    """

    def __init__(self, name: str, *, answered: bool = False) -> None:
        # By `id`. Each entry holds its object, so that no other can be given the same id.
        self._facts = contextvars.ContextVar[Mapping[int, tuple[object, T, object]]](name)
        self._answered = answered

    @contextlib.contextmanager
    def holding(self, facts: Iterable[tuple[object, T]]) -> Iterator[None]:
        trace = get_opaque_trace_state()
        new = {id(subject): (subject, fact, trace) for subject, fact in facts}
        token = self._facts.set({**self._facts.get({}), **new})
        try:
            yield
        finally:
            self._facts.reset(token)

    def get(self, subject: object) -> T | None:
        _, fact, trace = self._facts.get({}).get(id(subject), (None, None, None))
        return (
            None if fact is None or (self._answered and trace != get_opaque_trace_state()) else fact
        )
