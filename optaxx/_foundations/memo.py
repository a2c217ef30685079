"""What a wrapper knows about the arrays that it passes to its inner transformation."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic

from optaxx._foundations.types import T


class Memo(Generic[T]):
    """A fact about each of some arrays, for the length of a `with` block.

    It holds for those very objects. An array that a transformation in between has changed, or
    that has crossed a `jit`, is another object, and nothing is known of it.
    """

    def __init__(self, name: str) -> None:
        self._facts = contextvars.ContextVar[Mapping[int, tuple[object, T]]](name)

    @contextlib.contextmanager
    def holding(self, facts: Iterable[tuple[object, T]]) -> Iterator[None]:
        token = self._facts.set({**self._facts.get({}), **{id(f[0]): f for f in facts}})
        try:
            yield
        finally:
            self._facts.reset(token)

    def get(self, array: object) -> T | None:
        found = self._facts.get({}).get(id(array))
        return None if found is None else found[1]
