"""What Adam, Adamax and RAdam share."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optaxx._dtypes import abs_square, like
from optaxx._rules import new_weights
from optaxx._rules.elementwise import Formula, Step
from optaxx._storage.formats import Slot
from optaxx._types import Scalar, T


def with_betas(state_type: Callable[..., T], b1: Scalar, b2: Scalar) -> Callable[..., T]:
    """Makes states that record the two rates."""
    return lambda **fields: state_type(**fields, betas=jnp.array([b1, b2], jnp.float32))


def mean(rate: Scalar) -> Slot:
    """The first moment."""
    return Slot(lambda mu, g: average(mu, g, rate))


def mean_square(rate: Scalar) -> Slot:
    """Adam's second moment. Its sign is the mark of `new_weights`."""

    def advance(nu: jax.Array, g: jax.Array) -> jax.Array:
        return new_weights.marked_as(nu, average(abs(nu), abs_square(g), rate))

    return Slot(advance, real=True, squared=True)


def average(old: jax.Array, new: jax.Array, rate: Scalar) -> jax.Array:
    """One step of a moving average."""
    return like(rate, old) * old + like(1 - rate, old) * new


def log(rate: Scalar) -> Scalar:
    """The logarithm, in float64 for a Python number."""
    if isinstance(rate, jax.Array):
        return jnp.log(rate)
    return math.log(rate) if rate else -math.inf


def bias(rate: Scalar, t: jax.Array) -> jax.Array:
    """`1 - rate**t`, without the cancellation that has in float32."""
    return -jnp.expm1(t * log(rate))


def corrected_mean(b1: Scalar, t: jax.Array | None, *, nesterov: bool) -> Formula:
    """The first slot, corrected for its bias at step `t`, or with `None`, not corrected."""
    now, ahead = (1.0, 1.0) if t is None else (1 / bias(b1, t), 1 / bias(b1, t + 1))

    def mean(step: Step) -> jax.Array:
        m = step.new[0]
        if nesterov:
            return average(m * like(ahead, m), step.gradient * like(now, m), b1)
        return m * like(now, m)

    return mean
