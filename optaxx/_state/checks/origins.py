"""Asking where an array came from, so that a slip in a train step can be refused.

There are two ways to know. A function of ours may have left a note on the very array that it
returned. And under `jit`, a traced array leads back to the inputs that it was computed from.

Either may come up empty, as when the array has crossed into another `jit`. So no result may
depend on them, and a check that cannot tell lets the program run.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple

import jax
import jax.core
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from optaxx._dtypes import shape_of
from optaxx._types import T, Tree


class Notes(Generic[T]):
    """Notes on leaves, dense or sparse. A note lasts as long as its leaf, and does not keep it."""

    def __init__(self) -> None:
        self._notes: dict[tuple[int, ...], tuple[T, list[weakref.ref[object]]]] = {}

    def put(self, leaf: Tree, note: T) -> None:
        arrays = jax.tree.leaves(leaf)
        if not arrays or not all(isinstance(x, jax.Array) for x in arrays):
            return
        key = tuple(map(id, arrays))
        watchers = [weakref.ref(x, lambda _: self._notes.pop(key, None)) for x in arrays]
        self._notes[key] = note, watchers

    def get(self, leaf: Tree) -> T | None:
        """Returns the note on these very arrays. One that was computed from them has none."""
        found = self._notes.get(tuple(map(id, jax.tree.leaves(leaf))))
        return None if found is None else found[0]

    def all(self) -> list[T]:
        return [note for note, _ in self._notes.copy().values()]


class Sources(NamedTuple):
    """What some arrays were computed from, in the trace at hand."""

    inputs: dict[int, jax.Array]  # The trace's arguments and the arrays it closes over, by `id`.
    equations: list[JaxprEqn]

    def meet(self, other: "Sources") -> bool:
        """Whether the two have an input in common."""
        return not self.inputs.keys().isdisjoint(other.inputs)

    def shaped_as(self, array: jax.Array) -> "Sources":
        """Returns only the inputs that may be an earlier value of this array."""
        inputs = {key: x for key, x in self.inputs.items() if x.shape == array.shape}
        return self._replace(inputs=inputs)

    def all_equations(self) -> Iterator[JaxprEqn]:
        """Yields the equations, and those inside any calls and loops among them."""
        return _at_any_depth(self.equations)


def sources(tree: Tree) -> Sources:
    """Walks back from the traced arrays of a tree. Outside `jit` it finds nothing."""
    inputs = {}
    equations = {}
    waiting = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    while waiting:
        array = waiting.pop()
        # JAX does not document these attributes. Without them, every array counts as an input.
        equation = getattr(array, "parent", None)
        operands = getattr(equation, "in_tracers", None)
        if operands is None:
            if not isinstance(getattr(array, "val", None), Literal):
                inputs[id(array)] = array
        elif id(equation) not in equations:
            equations[id(equation)] = equation
            waiting += operands
    return Sources(inputs, list(equations.values()))


def numbers_in(equation: JaxprEqn) -> list[object]:
    """Returns the operands that are numbers in the program's text."""
    # While its trace is open, an equation has tracers for operands.
    operands = [
        getattr(x, "val", None) if isinstance(x, jax.core.Tracer) else x for x in equation.invars
    ]
    return [x.val for x in operands if isinstance(x, Literal) and not shape_of(x.aval)]


def _at_any_depth(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        for program in jaxprs_in_params(equation.params):
            yield from _at_any_depth(program.eqns)
