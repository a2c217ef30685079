"""Weights that joined a run after it had started, such as a new layer or a new row.

Adam corrects its moments by the step count, which all the weights share. A latecomer's moments are
younger than that, so its first steps would be up to 6.5 times the rate. The sign of the second
moment is otherwise unused, so a negative one marks it, and its steps are limited to the rate.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations.types import Scalar

MARK = -np.finfo(np.float32).tiny
"""A latecomer's first second moment. Minus zero would not survive a sum over devices."""


def is_late(nu: jax.Array) -> jax.Array:
    return jnp.signbit(nu)


def marked_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """A new second moment, with the mark of the old one."""
    return jnp.copysign(new, old)


def limited(divisor: jax.Array, least: Scalar, nu: jax.Array) -> jax.Array:
    """`divisor`, but for a latecomer no less than `least`."""
    return jnp.where(is_late(nu) & (divisor < least), least, divisor)
