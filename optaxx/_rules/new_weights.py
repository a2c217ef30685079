"""Weights that were added after training began, such as a new layer or a new row.

Adam corrects its moments by the step count, which all the weights share. A new weight's moments are
younger than that, so its first steps would be up to 6.5 times the rate. The sign of the second
moment is otherwise unused, so a negative one marks such a weight, and its steps are limited to the
rate. That needs no further state, and takes about a twentieth of a dense step's time on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._types import Scalar

MARK = -np.finfo(np.float32).tiny
"""A new weight's first second moment. Minus zero would not survive a sum over devices."""


def is_late(nu: jax.Array) -> jax.Array:
    return jnp.signbit(nu)


def marked_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """A new second moment, with the mark of the old one."""
    return jnp.copysign(new, old)


def limited(divisor: jax.Array, least: Scalar, nu: jax.Array) -> jax.Array:
    """`divisor`, but for a new weight no less than `least`."""
    return jnp.where(is_late(nu) & (divisor < least), least, divisor)
