"""The base class of our states."""

import functools
import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast, get_args, get_type_hints

import jax
import optax

from optaxx._state import printing
from optaxx._state.traits import Holds, Traits
from optaxx._trees import paths
from optaxx._types import T, Tree

if TYPE_CHECKING:
    from typing_extensions import TypeIs

PICKLED_AS = "optaxx._foundations.states"
"""The module that a pickle names, wherever a state's class is written. So classes can move."""


class State(tuple[object, ...]):
    """A named tuple that says what its transformation does, and prints in a few lines."""

    _fields: tuple[str, ...]

    def traits(self) -> Traits:
        raise NotImplementedError


def state(fields: type[T]) -> type[T]:
    """Makes a `State` of a named tuple that has a `traits` method.

    It is a decorator because a `NamedTuple` may have no other base class.
    """
    namespace = {"__module__": PICKLED_AS, "__repr__": printing.brief}
    bases = cast(type, fields), State
    return cast(type[T], type(fields.__name__, bases, namespace))


def is_ours(x: object) -> "TypeIs[State]":
    return isinstance(x, State)


@functools.cache
def declared(state_type: type) -> dict[str, Holds]:
    """Returns what each field of one of our states holds, going by its type."""
    found = {}
    for field, hint in get_type_hints(state_type, include_extras=True).items():
        kinds = [x for x in get_args(hint) if isinstance(x, Holds)]
        found[field] = kinds[0] if kinds else Holds.SHARED
    return found


def rebuilt(state: T, fields: Iterable[object]) -> T:
    """Returns a named tuple of the same type, ours or not, with other fields."""
    return type(state)(*fields)


def check_state(opt_state: T, name: str = "opt_state") -> T:
    """Returns `opt_state`, or raises if it is something else.

    A function that looks for a loss scale or for deferred steps finds none in such a thing, and
    would then do nothing. `None` passes, and so do bare arrays, which some rules have for a state.
    """
    if paths.has_state(opt_state):
        return opt_state
    if isinstance(opt_state, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f"{name} is the optimizer itself. Pass its state, from init or update.")

    for path, leaf in paths.arrays(opt_state):
        if not hasattr(leaf, "shape") and not isinstance(leaf, numbers.Number):
            raise TypeError(
                f"{name} must be an optimizer's state, from init or update, but it holds "
                f"something of type {type(leaf).__name__}."
            )
        if "skip_state" in path or "rate_state" in path:  # These are fields of ours.
            raise TypeError(
                f"{name} has lost its classes, and has dictionaries in their place. Restore it "
                "into tx.init(params), or in NNX pass the nnx.Optimizer itself."
            )
    return opt_state


def require_parameters(params: Tree) -> None:
    """Raises if the parameters hold a state of ours, since the two have then been swapped."""
    if any(map(is_ours, jax.tree.leaves(params, is_leaf=is_ours))):
        raise TypeError("params is an optimizer's state. Pass the parameters first, and then it.")
