"""What Adam, Adamax and RAdam share."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optaxx._dtypes import abs_square, like
from optaxx._precision.storage.formats import Slot
from optaxx._rules.elementwise import Formula, Step, elementwise
from optaxx._state.classes import AdamState, RAdamState
from optaxx._state.wrapping import Transformation
from optaxx._types import Scalar

S = TypeVar("S", AdamState, RAdamState)


def adam_like(
    state_type: type[S],
    betas: tuple[Scalar, Scalar],
    formula_at: Callable[[jax.Array], Formula],
    state_dtype: DTypeLike | None,
    mu_dtype: DTypeLike | None = None,
) -> Transformation:
    """Returns a rule with Adam's two moments."""
    b1, b2 = betas

    def advance_nu(nu: jax.Array, g: jax.Array) -> jax.Array:
        # A checkpoint of release 0.2 may hold it negated, and Orbax restores that as it is.
        return average(abs(nu), abs_square(g), b2)

    return elementwise(
        state_type,
        {"mu": mean(b1), "nu": Slot(advance_nu)},
        formula_at,
        state_dtype,
        settings=lambda: {"betas": jnp.array(betas, jnp.float32)},
        mu_dtype=mu_dtype,
    )


def mean(rate: Scalar) -> Slot:
    """Returns the first moment."""
    return Slot(lambda mu, g: average(mu, g, rate))


def average(old: jax.Array, new: jax.Array, rate: Scalar) -> jax.Array:
    """Returns one step of a moving average."""
    return like(rate, old) * old + like(1 - rate, old) * new


def log(rate: Scalar) -> Scalar:
    """Returns the logarithm, in float64 for a Python number."""
    if isinstance(rate, jax.Array):
        return jnp.log(rate)
    return math.log(rate) if rate else -math.inf


def bias(rate: Scalar, t: jax.Array) -> jax.Array:
    """Returns `1 - rate**t`, without the cancellation that has in float32."""
    return -jnp.expm1(t * log(rate))


def corrected_mean(b1: Scalar, t: jax.Array | None, *, nesterov: bool) -> Formula:
    """Returns the first slot, corrected for its bias at step `t`, or with `None`, not corrected."""
    now = ahead = 1.0
    if t is not None:
        now = 1 / bias(b1, t)
        ahead = 1 / bias(b1, t + 1)

    def mean(step: Step) -> jax.Array:
        m = step.new[0]
        if nesterov:
            return average(m * like(ahead, m), step.gradient * like(now, m), b1)
        return m * like(now, m)

    return mean
