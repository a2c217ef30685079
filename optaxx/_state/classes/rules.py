"""The states of the rules, and of the links around them in a chain."""

from typing import Generic, NamedTuple

import jax

from optaxx._state import traits
from optaxx._state.base import PICKLED_AS, state
from optaxx._state.traits import Does, ExactByPath, Magnitudes, Means, Squares, Traits
from optaxx._types import T


class Quantized(NamedTuple, Generic[T]):
    """What takes the place of a moment in int8. `formats.codec_for` says how it is encoded.

    In a state, both are trees like the parameters. A leaf that is kept as floats has no scales.
    """

    codes: T
    scales: T  # Shaped as the first axes of the codes are.


Quantized.__module__ = PICKLED_AS


@state
class AdamState(NamedTuple):
    count: jax.Array
    mu: Means
    nu: Squares
    betas: jax.Array  # (b1, b2), for exports.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adam")


@state
class AdamaxState(NamedTuple):
    count: jax.Array
    mu: Means
    nu: Magnitudes  # The infinity norm.
    betas: jax.Array  # (b1, b2), for exports.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adamax")


@state
class RAdamState(NamedTuple):
    count: jax.Array
    mu: Means
    nu: Squares
    betas: jax.Array

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "radam")


@state
class MomentumState(NamedTuple):
    count: jax.Array
    trace: Means

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "momentum")


@state
class AdagradState(NamedTuple):
    count: jax.Array
    sum_of_squares: Squares  # If it is row-wise, a matrix has one number a row.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "adagrad")


@state
class MuonState(NamedTuple):
    count: jax.Array
    mu: Means
    beta: jax.Array  # For exports.

    def traits(self) -> Traits:
        return traits.of_rule(self.count, "muon")


@state
class TrustRatioState(NamedTuple):
    trust_ratios: ExactByPath  # Of the last step.

    def traits(self) -> Traits:
        return Traits(Does.READS_ALL_ROWS | Does.CHANGES_UPDATES)


@state
class LearningRateState(NamedTuple):
    count: jax.Array
    last_rate: jax.Array  # Before the first step, the rate that it will use.

    def traits(self) -> Traits:
        return Traits(
            Does.CHANGES_UPDATES,
            metrics=lambda: {"step": self.count, "learning_rate": self.last_rate},
            steps=("count",),
        )


@state
class ClipState(NamedTuple):
    grad_norm: jax.Array  # Before clipping.

    def traits(self) -> Traits:
        return Traits(metrics=lambda: {"grad_norm": self.grad_norm})


@state
class DecayState(NamedTuple):
    count: jax.Array  # Only a decay with a schedule has this state.

    def traits(self) -> Traits:
        return Traits(Does.CHANGES_UPDATES, steps=("count",))
