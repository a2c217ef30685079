"""What Adam, Adamax and RAdam share."""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optaxx._dtypes import abs_square, like
from optaxx._rules import new_weights
from optaxx._rules.elementwise import Formula, Step, elementwise
from optaxx._state.classes import AdamState, RAdamState
from optaxx._state.wrapping import Inner, Transformation, as_inner, transformation
from optaxx._storage.formats import Slot
from optaxx._storage.rounding_noise import CountAndRows
from optaxx._types import Scalar, Tree

S = TypeVar("S", AdamState, RAdamState)


def adam_like(
    state_type: type[S],
    betas: tuple[Scalar, Scalar],
    formula_at: Callable[[jax.Array], Formula],
    state_dtype: DTypeLike | None,
    mu_dtype: DTypeLike | None = None,
) -> Transformation:
    """A rule with Adam's two moments. The second one's sign is the mark of `new_weights`."""
    b1, b2 = betas

    def rule(marks: new_weights.Marks) -> Inner:
        def advance(nu: jax.Array, g: jax.Array) -> jax.Array:
            return marks.carried(nu, average(abs(nu), abs_square(g), b2))

        tx = elementwise(
            lambda **fields: state_type(**fields, betas=marks.recorded(b1, b2)),
            {"mu": mean(b1), "nu": Slot(advance, real=True, squared=True)},
            formula_at,
            state_dtype,
            own_dtypes={"mu": ("mu_dtype", mu_dtype)},
        )
        return as_inner("rule", tx)

    def update(updates: Tree, state: S, params: Tree = None, **extra: object) -> tuple[Tree, S]:
        marks = new_weights.Marks.at(CountAndRows.of(state.count).count, state.betas)
        out, new = rule(marks).update(updates, state, params)
        assert isinstance(new, state_type)
        return out, new

    init = cast(Callable[[Tree], S], rule(new_weights.Marks(held=False, dropped=False)).init)
    return transformation(init, update)


def mean(rate: Scalar) -> Slot:
    """The first moment."""
    return Slot(lambda mu, g: average(mu, g, rate))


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
