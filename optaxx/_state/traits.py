"""What a state says about its transformation.

An optax transformation is two closures, which nothing can look into. But its state mirrors the
chain, so `metrics`, the order checks and `interop` learn what they need from the states. Each of
ours has a `traits` method, and `optax_traits` has a table for optax's.

A state of ours also says what each field holds, by its type, as in `mu: Means`. Such a field is a
tree like the parameters, or a dictionary by their paths. Each of its arrays has the axes of its
weight, or only the first of them. A field of any other type belongs to no weight.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, NamedTuple, TypeAlias

import jax

from optaxx._types import ByPath, Tree


class Does(enum.Flag):
    """What a transformation does that can matter to its neighbours."""

    NOTHING = 0
    UNKNOWN = enum.auto()
    """We know nothing about it."""
    KEEPS_GRADIENTS = enum.auto()
    """It sums or averages gradients, so one NaN stays in it for good."""
    CHANGES_UPDATES = enum.auto()
    """It is known to change the updates that it is given, or that its inner one gives."""
    COVERS_SOME = enum.auto()
    """Its inner transformation gets only some of the parameters."""
    GATES = enum.auto()
    """It runs its inner transformation, or keeps that one's state, only on some steps."""
    WINDOW = enum.auto()
    """It takes one step from the gradients of several calls."""
    SKIPS = enum.auto()
    """It is a check of ours that skips steps, and says so in its field `skipped`."""
    CHECKS_OVERFLOW = enum.auto()
    """It is an overflow check, whose own neighbours are checked too."""
    SCALES_LOSS = enum.auto()
    """It takes its gradients to be scaled."""
    ADAPTS_SCALE = enum.auto()
    """It changes the loss scale when it sees an overflow."""
    PERIODIC = enum.auto()
    """It acts on every row once in a while."""
    DEFERS = enum.auto()
    """It leaves rows out of date."""
    AVERAGES = enum.auto()
    """It takes the rows that its inner transformation does not move to stand still."""
    BY_ROWS = enum.auto()
    """It gives its inner transformation only the rows in the batch."""
    READS_ALL_ROWS = enum.auto()
    """Each row's step depends on the weights of the other rows."""
    NEEDS_WHOLE_TABLE = enum.auto()
    """Its state means nothing when some rows are cut out of it."""
    ROUNDS_SLOTS = enum.auto()
    """It is a rule of the element-wise driver, which rounds any narrow state at random."""
    KEEPS_WEIGHTS = enum.auto()
    """It keeps digits of the weights, which start afresh if anything else moves those."""
    SCHEDULES_INNER = enum.auto()
    """It changes the settings of its inner transformation on every call."""


class Ban(NamedTuple):
    """An arrangement that would give a wrong result."""

    where: Literal["inside", "around", "before", "after"]
    what: Does | None  # `None` bans any transformation there.
    message: str  # `{}` stands for the name of the other state.
    unless_around: Does = Does.NOTHING


class Gate(NamedTuple):
    """How to tell whether a wrapper let its inner transformation take a step. See `steps`."""

    field: str  # The field that holds the inner state.
    opened: Callable[[Tree], jax.Array]  # It is given the wrapper's state from before the call.


@dataclasses.dataclass(frozen=True)
class Traits:
    """All that other modules may assume about a state.

    Attributes:
        does: What its transformation does.
        bans: What may not be near it.
        bans_in_use: More of those, which matter only to the function that reads this state,
            such as `catch_up`.
        metrics: Computes its entries of `optaxx.metrics`.
        gate: For a wrapper that steps on only some calls, whether the last one was a step.
        steps: The fields that hold a number of steps applied, which an import sets.
        together: The fields that the rest of the state means nothing without.
        moments: The rule whose moments it holds, by the name that other frameworks know.
        keeps: What else it holds that later steps depend on, in words for a message.
    """

    does: Does = Does.NOTHING
    bans: tuple[Ban, ...] = ()
    bans_in_use: tuple[Ban, ...] = ()
    metrics: Callable[[], Mapping[str, jax.Array]] = dict
    gate: Gate | None = None
    steps: tuple[str, ...] = ()
    together: tuple[str, ...] = ()
    moments: str | None = None
    keeps: str | None = None


def of_rule(count: jax.Array, moments: str | None = None) -> Traits:
    """Returns the traits of a rule that is built by `elementwise`."""
    return Traits(
        Does.KEEPS_GRADIENTS | Does.ROUNDS_SLOTS,
        metrics=lambda: {"step": count},
        steps=("count",),
        together=("count",),
        moments=moments,
    )


class Holds(enum.Enum):
    """The kinds of value in a state."""

    SHARED = enum.auto()
    """A count or a setting, which belongs to no weight."""
    MEANS = enum.auto()
    """Averages or sums of gradients, which may have either sign."""
    MAGNITUDES = enum.auto()
    """Sizes of gradients, which are real and not negative."""
    SQUARES = enum.auto()
    """Sizes of squared gradients, which span twice as many octaves."""
    EXACT = enum.auto()
    """Values that must not be rounded, such as copies of the weights."""
    STAMPS = enum.auto()
    """The step at which each row was last up to date."""
    UNKNOWN = enum.auto()
    """A field of another library's state, about which nothing is declared."""


Means: TypeAlias = Annotated[Tree, Holds.MEANS]
Magnitudes: TypeAlias = Annotated[Tree, Holds.MAGNITUDES]
Squares: TypeAlias = Annotated[Tree, Holds.SQUARES]
Exact: TypeAlias = Annotated[Tree, Holds.EXACT]
ExactByPath: TypeAlias = Annotated[ByPath, Holds.EXACT]
Stamps: TypeAlias = Annotated[ByPath, Holds.STAMPS]

MOMENTS = Holds.MEANS, Holds.MAGNITUDES, Holds.SQUARES
"""The kinds that a rule may keep in a narrow format."""
