"""Whether a call of `update` took a step, and for which part of the state.

A guard may skip a call, and a window may only add to its mean. Each such wrapper declares a `Gate`
in its traits. A part of the state took a step if all the gates around it opened.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._state import microbatches, search
from optaxx._state.traits import Does, Gate
from optaxx._trees.paths import Path
from optaxx._types import Tree


class _Answer(NamedTuple):
    """What one gate did on a call."""

    opened: jax.Array
    path: Path  # Where its inner state is.
    covers_all: bool  # Whether all the parameters pass through it.


class Call:
    """One call of `update`, as the states before and after it show it.

    Each answer is a flag, or `None` if every call is a step. Then nothing need be selected.
    """

    def __init__(self, old_state: Tree, new_state: Tree) -> None:
        self._answers = []
        for (old, _), (new, gate) in zip(_gates(old_state), _gates(new_state), strict=True):
            answer = _Answer(
                opened=gate.opened(old.state),
                path=(*new.path(), gate.field),
                covers_all=not new.is_inside(Does.COVERS_SOME),
            )
            self._answers.append(answer)

    def was_idle(self) -> jax.Array | None:
        """Whether the call took no step for any of the parameters."""
        return _any_closed([x for x in self._answers if x.covers_all])

    def was_idle_at(self, path: Path) -> jax.Array | None:
        """Whether the call took no step for the part of the state that has this path."""
        return _any_closed([x for x in self._answers if path[: len(x.path)] == x.path])


def taken(state: Tree) -> jax.Array | None:
    """Returns the outermost count of steps in a state, or `None` if it has none."""
    for found, _ in search.find(state):
        for field in search.traits_of(found).steps:
            for count in jax.tree.leaves(getattr(found, field))[:1]:
                if not jnp.ndim(count):
                    return count
    return None


def has_a_partial_gate(state: Tree) -> bool:
    """Whether some parameters may take a step on a call on which others do not."""
    return any(found.is_inside(Does.COVERS_SOME) for found, _ in _gates(state))


def _gates(state: Tree) -> list[tuple[search.Found[tuple[Tree, ...]], Gate]]:
    gates = []
    for found in search.find(state):
        traits = search.traits_of(found.state)
        # A microbatch that a guard skips may still end its window. So only the window can tell.
        leaves_it_to_a_window = traits.does & Does.SKIPS and microbatches.accumulates(found.state)
        if traits.gate is not None and not leaves_it_to_a_window:
            gates.append((found, traits.gate))
    return gates


def _any_closed(answers: list[_Answer]) -> jax.Array | None:
    if not answers:
        return None
    return ~jnp.stack([answer.opened for answer in answers]).all()
