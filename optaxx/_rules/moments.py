"""What Adam, Adamax and RAdam share: two moments, and a direction made from them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import rounding
from optaxx._foundations.checks import Scalar
from optaxx._foundations.dtypes import abs_square, like, widen
from optaxx._foundations.guard import Guard
from optaxx._foundations.leaves import Leaves, zeros
from optaxx._foundations.slices import dense

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def two_moments(
    state_type: Any,
    b1: Scalar,
    b2: Scalar,
    state_dtype: Any,
    next_nu: Binary,
    direction_at: Callable[[jax.Array], Binary],
) -> optax.GradientTransformationExtraArgs:
    """A rule from `next_nu(nu, g)` and `direction_at(t)(mu, nu)`, where `t` starts at 1."""
    state_dtype = rounding.check_state_dtype(state_dtype)

    def betas() -> jax.Array:
        return jnp.array([b1, b2], jnp.float32)

    def init(params: optax.Params) -> Any:
        mu, nu = zeros(params, state_dtype), zeros(params, state_dtype)
        return state_type(jnp.zeros((), jnp.int32), mu, jax.tree.map(jnp.real, nu), betas())

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads, guard = Leaves(updates, params), Guard.of(extra)
        count = optax.safe_increment(state.count)
        direction = direction_at(count.astype(float))

        def keep(old: jax.Array, new: jax.Array, stream: int) -> jax.Array:
            return guard.hold(old, rounding.store(new, old.dtype, count, stream))

        mus, nus = grads.of(state.mu), grads.of(state.nu)
        out = []
        for i, (g, mu, nu) in enumerate(zip(grads, mus, nus, strict=True)):
            g = dense(g, mu)
            mus[i] = keep(mu, average(widen(mu), g, b1), 2 * i)
            nus[i] = keep(nu, next_nu(widen(nu), g), 2 * i + 1)
            # From the stored moments, so that XLA can update them in place.
            dtype = jnp.promote_types(g.dtype, mu.dtype)
            out.append(direction(mus[i].astype(dtype), widen(nus[i])))
        mu, nu = grads.replace(mus, state.mu), grads.replace(nus, state.nu)
        return grads.replace(out), state_type(count, mu, nu, betas())

    return optax.GradientTransformationExtraArgs(init, update)


def average(old: jax.Array, new: jax.Array, rate: Scalar) -> jax.Array:
    """One step of a moving average."""
    return like(rate, old) * old + like(1 - rate, old) * new


def mean_square(b2: Scalar) -> Binary:
    """Adam's second moment."""
    return lambda nu, g: average(nu, abs_square(g), b2)


def log(rate: Scalar) -> Any:
    """The logarithm, in float64 for a Python number."""
    if isinstance(rate, jax.Array):
        return jnp.log(rate)
    return math.log(rate) if rate else -math.inf


def bias(rate: Scalar, t: jax.Array) -> jax.Array:
    """`1 - rate**t`, without the cancellation that has in float32."""
    return -jnp.expm1(t * log(rate))
