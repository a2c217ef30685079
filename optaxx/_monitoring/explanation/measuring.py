"""The figures of one leaf, which may be sparse. No table's dense gradient is ever made."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._dtypes import is_half, widen
from optaxx._tables.arithmetic import coalesced, map_values, scaled, with_values
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import norms


class Flow(NamedTuple):
    """What went into a link and what came out, as sums that can be added over leaves."""

    square_in: float
    square_out: float
    product: float  # Of the two.
    slope: float  # The product of the result with the gradient. It is negative downhill.

    @property
    def size(self) -> float:
        return math.sqrt(self.square_out)

    @property
    def factor(self) -> float:
        return math.sqrt(ratio(self.square_out, self.square_in))

    @property
    def cosine(self) -> float:
        """Of the angle by which the link turned what it was given."""
        return ratio(self.product, math.sqrt(self.square_in) * self.size)


def flow(out: Leaf, given: Leaf, gradient: Leaf) -> Flow:
    square_out, square_in, square_of_gradient, *cosines = map(
        float, _compared(out, given, gradient)
    )
    product = cosines[0] * math.sqrt(square_out * square_in)
    slope = cosines[1] * math.sqrt(square_out * square_of_gradient)
    return Flow(square_in, square_out, product, slope)


def added(flows: Iterable[Flow]) -> Flow:
    return Flow(*map(sum, zip(Flow(0, 0, 0, 0), *flows, strict=True)))


def ratio(a: float, b: float) -> float:
    return a / b if b else math.nan


class Entries(NamedTuple):
    """How many entries of a gradient are of each kind. A sparse one has only its listed rows."""

    total: float
    zero: float
    not_finite: float
    finer_than_float16: float  # These show that the gradient was not computed in float16.


def entries(gradient: Leaf) -> Entries:
    return Entries(*map(float, _counted(gradient)))


def size(x: Leaf) -> float:
    return math.sqrt(_square(x))


def kept_share(weight: jax.Array, step: Leaf) -> float:
    """Returns how much of a step is left once `apply_updates` has rounded the weight."""
    if is_sparse(step) or not is_half(weight):
        return 1.0
    moved = widen((weight + step).astype(weight.dtype)) - widen(weight)
    rounding = flow(moved, step, step)
    return ratio(rounding.product, rounding.square_in)


@jax.jit
def _square(x: Leaf) -> jax.Array:
    return norms.sums_of_squares([x])[0]


@jax.jit
def _compared(x: Leaf, *others: Leaf) -> list[jax.Array]:
    """Returns the squared norms of all, and the cosine of `x` with each of the others."""
    leaves = [x, *others]
    squares = norms.sums_of_squares(leaves)
    first, *units = (
        scaled(leaf, jnp.where(square > 0, jax.lax.rsqrt(square), 0))
        for leaf, square in zip(leaves, squares, strict=True)
    )
    # For unit vectors, |a + b|**2 is 2 + 2*cosine. Leaves of any two kinds can be added.
    return [*squares, *(_square(first + unit) / 2 - 1 for unit in units)]


@jax.jit
def _counted(gradient: Leaf) -> list[jax.Array]:
    def is_finer(x: jax.Array) -> jax.Array:
        units = jnp.abs(x) * 2.0**24  # Every float16 is a whole number of these.
        return units != jnp.round(units)

    merged = coalesced(gradient)
    counts = []
    for test in lambda x: jnp.ones_like(x, bool), lambda x: x == 0, _is_not_finite, is_finer:
        if is_sparse(merged):
            flags = with_values(merged, test(merged.values).astype(jnp.float32))
        else:
            flags = map_values(lambda x, test=test: test(x).astype(jnp.float32), merged)
        counts.append(_square(flags))
    return counts


def _is_not_finite(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(x)
