"""What a wrapper tells the rules inside it, to save work. No result depends on a hint.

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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import Partial

from optaxx._tables.indexed_slices import Leaf
from optaxx._tables.sharded_rows import Rows
from optaxx._trees import norms
from optaxx._types import T, Tree


class _Fact(NamedTuple, Generic[T]):
    subject: object  # It is held, so that no other object can be given its `id`.
    value: T
    trace: object  # JAX's trace at the time.


class Hint(Generic[T]):
    """One kind of fact about objects, for the length of a `with` block.

    Args:
        name: What the facts are.
        answered: True if the inner rule writes results back for the wrapper to read. Such a fact is
            hidden from a rule that is traced apart, as in a `cond` that closes over its state,
            since that rule's arrays would outlive their trace.
    """

    def __init__(self, name: str, *, answered: bool = False) -> None:
        self._facts = contextvars.ContextVar[Mapping[int, _Fact[T]]](name)
        self._answered = answered

    @contextlib.contextmanager
    def holding(self, facts: Iterable[tuple[object, T]]) -> Iterator[None]:
        """Makes each value known about its subject, inside the block."""
        trace = get_opaque_trace_state()
        known = dict(self._facts.get({}))
        for subject, value in facts:
            known[id(subject)] = _Fact(subject, value, trace)
        token = self._facts.set(known)
        try:
            yield
        finally:
            self._facts.reset(token)

    def get(self, subject: object) -> T | None:
        """Returns what is known about this very object, if anything."""
        fact = self._facts.get({}).get(id(subject))
        if fact is None or (self._answered and fact.trace != get_opaque_trace_state()):
            return None
        return fact.value


# The norms that the overflow check has taken, so that a clip need not take them again.
SQUARES = Hint[jax.Array]("squared norms")


def sums_of_squares(grads: Sequence[Leaf]) -> list[jax.Array]:
    """Like `norms.sums_of_squares`. A gradient that has been changed since is measured again."""
    known = [SQUARES.get(g) for g in grads]
    pairs = zip(grads, known, strict=True)
    fresh = iter(norms.sums_of_squares(g for g, square in pairs if square is None))
    return [next(fresh) if square is None else square for square in known]


# `master_weights` hands on float32 weights that it derives, entry by entry, from what is stored.
# XLA usually fuses that into whatever reads them. Below are the two cases in which it does not.

DERIVATIONS = Hint[Partial]("the element-wise call that gave a weight")


def weight_rows(table: jax.Array, at: Rows) -> jax.Array:
    """Takes rows of a weight. On a TPU, XLA would otherwise derive the whole table first."""
    call = DERIVATIONS.get(table)
    if call:
        return jax.tree.map(at.take, call)()
    return at.take(table)


def afresh(params: Tree) -> Tree:
    """Returns `params`, derived again.

    Use it inside a `cond`, for which XLA would store them all.
    """

    def derived(weight: jax.Array) -> jax.Array:
        call = DERIVATIONS.get(weight)
        return call() if call else weight

    return jax.tree.map(derived, params)
