"""The formats in which state is kept between steps. Arithmetic is float32 or wider in all."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._foundations import boxes, checks, cpu, paths, rows
from optaxx._foundations.dtypes import is_half, shape_of, wide_dtype, widen
from optaxx._foundations.types import Scalar, Tree
from optaxx._foundations.window import Window


class Seed(NamedTuple):
    """All that the random rounding of an array depends on."""

    count: jax.Array  # The step.
    stream: int  # A number for each array.
    window: Window | None = None  # The table, if the array is some of its rows.


@dataclasses.dataclass(frozen=True)
class Format:
    """Plain floats of one dtype, or with `None`, of the weight's own but at least float32."""

    dtype: np.dtype | None = None

    exact = True
    """Whether values are stored as they are, so that a sparse gradient can be added in place."""

    def first(self, weight: jax.Array, value: Scalar, *, by_row: bool) -> jax.Array:
        """The first state of a weight, or of each of its rows, sharded as those are."""
        dtype = self.dtype or wide_dtype(weight)
        zeros = rows.counters(weight).astype(dtype) if by_row else jnp.zeros_like(weight, dtype)
        return zeros if checks.is_zero(value) else zeros + jnp.asarray(value, dtype)

    def decode(self, stored: jax.Array) -> jax.Array:
        return widen(stored)

    def encode(self, x: jax.Array, seed: Seed) -> jax.Array:
        return x.astype(self.dtype)


class StochasticBfloat16(Format):
    """bfloat16, rounded up or down at random, without bias.

    Rounding to nearest would lose any change under 1/512 of the value, such as one step
    of an average with rate 0.999. The noise is a hash of the step, the entry's position
    and the stream, so it needs no key and is the same on any mesh and after a resume.
    """

    exact = False

    def encode(self, x: jax.Array, seed: Seed) -> jax.Array:
        if jnp.iscomplexobj(x):
            raise ValueError("state_dtype=bfloat16 cannot hold complex moments.")
        cut = _cut(x.astype(jnp.float32), _noise(x.shape, seed))
        # Without the barrier, XLA rounds again in every consumer, from a copy of the old state.
        return cpu.on_one_cpu(jax.lax.optimization_barrier, lambda x: x, cut.astype(self.dtype))


def requested(state_dtype: DTypeLike | None) -> Format:
    """The format that the argument `state_dtype` names."""
    if state_dtype is None:
        return Format()
    for dtype in map(jnp.dtype, (jnp.bfloat16, jnp.float32, jnp.float64)):
        if dtype == state_dtype:
            return of(jax.dtypes.canonicalize_dtype(dtype))
    raise ValueError(
        f"state_dtype must be bfloat16, float32 or float64, got {state_dtype!r}. "
        "(Squared gradients underflow in float16.)"
    )


def of(dtype: np.dtype) -> Format:
    """The format of an array of state that has this dtype."""
    return StochasticBfloat16(dtype) if dtype == jnp.bfloat16 else Format(dtype)


def init_wide(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """`init(params)`, with state widened where it is half only because the weights are.

    Stock rules start their moments in the weights' dtype, where small gradients underflow and
    sums stall. State that is half by request, as with `state_dtype`, stays so.
    """
    state = init(params)
    if not any(map(is_half, jax.tree.leaves(state))):
        return state

    def stand_in(p: object) -> object:
        return jnp.zeros(shape_of(p), jnp.float32) if is_half(p) else p

    reference = jax.eval_shape(lambda: init(jax.tree.map(stand_in, params)))
    by_request = {path for path, x in paths.flatten(reference) if is_half(x)}
    flat = paths.flatten(state)
    leaves = [widen(x) if is_half(x) and path not in by_request else x for path, x in flat]
    return boxes.rebox(leaves, state)


@jax.custom_jvp
def _cut(x: jax.Array, noise: jax.Array) -> jax.Array:
    """bfloat16 is the upper half of float32: adds noise to the lower half, and cuts it off."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    noisy = jnp.where(jnp.isfinite(x), bits + (noise >> 16), bits)
    return jax.lax.bitcast_convert_type(noisy & np.uint32(0xFFFF0000), jnp.float32)


_cut.defjvps(lambda dx, *_: dx, None)  # On average it changes nothing.


def _noise(shape: tuple[int, ...], seed: Seed) -> jax.Array:
    count, stream, window = seed
    position, whole = jnp.zeros(shape, jnp.uint32), window.table.shape if window else shape
    for axis in range(len(shape)):
        index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        if window and axis == window.rows.axis:
            index = jax.lax.broadcast_in_dim(window.rows.ids.astype(jnp.uint32), shape, (axis,))
        position += index * np.uint32(math.prod(whole[axis + 1 :]) % 2**32)
    # The seed comes last. Added to one axis first, it would be a kernel of its own.
    return _mix(position + _mix(_mix(count.astype(jnp.uint32)) + np.uint32(stream)))


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
