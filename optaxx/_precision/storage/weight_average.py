"""How a moving average of the weights is stored, so that idle rows cost nothing.

A row's average is brought up to date only when the row is about to move. The row has had the same
weights since it last moved, so `n` steps of the average come to one step with the product of their
decays:

    average = weights + (decay_1 * ... * decay_n) * (average - weights)

A clock holds the sum of `-log(decay)` over all steps, and each row notes the clock's reading when
it is brought up to date. The product is `exp(then - now)`. The clock is two integers, a whole
number and a fraction, since a float would lose the small differences in a long run.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx._backends import scheduling
from optaxx._dtypes import finite_part
from optaxx._precision.storage.precise_weights import Weight
from optaxx._precision.storage.rounding_noise import Seed
from optaxx._state.classes import AverageState
from optaxx._trees import paths
from optaxx._trees.leaves import as_dict
from optaxx._types import Scalar

_BITS = 30  # Of the clock's fraction.
_LONG = 32  # After this many on the clock, nothing is left of an average.


class Average(NamedTuple):
    """The average of some rows, and the clock's reading when each was last up to date."""

    value: jax.Array
    whole: jax.Array
    part: jax.Array

    def until(self, clock: jax.Array, weights: jax.Array, seed: Seed | None = None) -> "Average":
        """Returns the average brought up to date, if the rows have had these weights since.

        With a `seed` it is rounded at random. Otherwise a slow average would stall: at a decay of
        0.9999, a step is lost once the average is within 0.06% of the weight.
        """
        real = jnp.finfo(self.value.dtype).dtype
        whole = clock[0] - self.whole
        part = clock[1] - self.part
        borrow = (part < 0).astype(jnp.int32)
        time = (whole - borrow).astype(real) + (part + (borrow << _BITS)).astype(real) / 2**_BITS

        share = jnp.where(time < _LONG, -jnp.expm1(-time), 1)
        share = jnp.expand_dims(share, tuple(range(share.ndim, weights.ndim)))
        change = (share * (finite_part(weights) - self.value)).astype(self.value.dtype)
        if seed is None or real != jnp.float32:
            value = self.value + change
        else:
            # One random number serves all the entries. The error is in float32's last digit.
            uniform = (seed.bits(()) >> 8).astype(real) / 2**24
            value = _add_unbiased(self.value, change, uniform)

        # Readings that wait for the old ones can overwrite them in place.
        never = self.part < 0
        new_whole = scheduling.after(never, clock[0], replacing=self.whole)
        new_part = scheduling.after(never, clock[1], replacing=self.part)
        return Average(value, new_whole, new_part)


def first_clock() -> jax.Array:
    """Returns a clock that has run long, so each row's average is its weight, even if loaded."""
    return jnp.array([_LONG, 0], jnp.int32)


def ticked(clock: jax.Array, decay: Scalar) -> jax.Array:
    """Returns the clock after one more step."""
    if isinstance(decay, jax.Array):
        time = jnp.clip(-jnp.log(decay), 0, _LONG)
    elif decay:
        time = min(-math.log(decay), _LONG)
    else:
        time = _LONG
    whole = clock[0] + jnp.round(time // 1).astype(jnp.int32)
    part = clock[1] + jnp.round(time % 1 * 2**_BITS).astype(jnp.int32)
    return jnp.stack([whole + (part >> _BITS), part % 2**_BITS])


def on_another_clock(
    whole: np.ndarray, part: np.ndarray, old: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the readings that are as long ago on the `new` clock as these on the `old` one."""
    carry, part = np.divmod(part + (new[1] - old[1]), 2**_BITS)
    return (whole + (new[0] - old[0]) + carry).astype(np.int32), part.astype(np.int32)


def averages(state: AverageState) -> dict[str, Average]:
    """Returns what is stored for each weight, by path."""
    wholes = as_dict(state.seen_whole)
    parts = as_dict(state.seen_part)
    return {k: Average(x, wholes[k], parts[k]) for k, x in paths.named(state.average).items()}


def with_averages(state: AverageState, new: Mapping[str, Average]) -> AverageState:
    """Undoes `averages`. A weight that `new` leaves out keeps what it has."""
    values = paths.named(state.average)
    wholes = as_dict(state.seen_whole)
    parts = as_dict(state.seen_part)
    for name, average in new.items():
        values[name], wholes[name], parts[name] = average
    return state._replace(
        average=paths.updated(state.average, values),
        seen_whole=wholes or state.seen_whole,
        seen_part=parts or state.seen_part,
    )


def settled(state: AverageState, weights: Mapping[str, Weight]) -> AverageState:
    """Returns the state with every row up to date, so that the weights can be changed."""
    has_begun = (state.clock != first_clock()).any()
    new = {}
    for name, old in averages(state).items():
        current = old.until(state.clock, weights[name].precise())
        new[name] = optax.tree.where(has_begun, current, old)
    return with_averages(state, new)


@jax.custom_jvp
def _add_unbiased(x: jax.Array, change: jax.Array, uniform: jax.Array) -> jax.Array:
    """Returns `x + change` in float32, rounded up or down so that it is right on average."""
    if jnp.iscomplexobj(x):
        real = _add_unbiased(x.real, change.real, uniform)
        imaginary = _add_unbiased(x.imag, change.imag, uniform)
        return jax.lax.complex(real, imaginary)
    nearest = x + change
    lost = change - (nearest - x)
    # The next float on the side of the exact sum is one more or one less, as an integer.
    outward = jnp.where((lost > 0) == (nearest > 0), 1, -1).astype(jnp.int32)
    other = (nearest.view(jnp.int32) + outward).view(jnp.float32)
    return jnp.where(abs(lost) > uniform * abs(other - nearest), other, nearest)


_add_unbiased.defjvps(lambda dx, *_: dx, lambda dx, *_: dx, None)
