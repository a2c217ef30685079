"""Storing moments in `state_dtype`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations import cpu


def check_state_dtype(state_dtype: Any) -> np.dtype | None:
    """Returns the dtype, or `None` for the default."""
    if state_dtype is None:
        return None
    for dtype in map(jnp.dtype, (jnp.bfloat16, jnp.float32, jnp.float64)):
        if dtype == state_dtype:
            return jax.dtypes.canonicalize_dtype(dtype)
    raise ValueError(
        f"state_dtype must be bfloat16, float32 or float64, got {state_dtype!r}. "
        "(Squared gradients underflow in float16.)"
    )


def store(x: jax.Array, dtype: np.dtype, count: jax.Array, stream: int) -> jax.Array:
    """Casts `x`; to bfloat16 it rounds up or down at random, without bias.

    Rounding to nearest would lose any change under 1/512 of the value, such as one step
    of an average with rate 0.999. The noise is a hash of the step, the entry's position
    and `stream`, so it needs no key and is the same on any mesh and after a resume.
    """
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    if jnp.iscomplexobj(x):
        raise ValueError("state_dtype=bfloat16 cannot hold complex moments.")
    x = x.astype(jnp.float32)
    position = _mix(_mix(count.astype(jnp.uint32)) + np.uint32(stream))
    for axis in range(x.ndim):
        stride = np.uint32(math.prod(x.shape[axis + 1 :]) % 2**32)
        position += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * stride
    # bfloat16 is the upper half of float32: add noise to the lower half, and cut it off.
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    noisy = jnp.where(jnp.isfinite(x), bits + (_mix(position) >> 16), bits)
    cut = jax.lax.bitcast_convert_type(noisy & np.uint32(0xFFFF0000), jnp.float32)
    # Without the barrier, XLA rounds again in every consumer, from a copy of the old state.
    return cpu.on_one_cpu(jax.lax.optimization_barrier, lambda x: x, cut.astype(dtype))


def _mix(x: jax.Array) -> jax.Array:
    """The 32-bit finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
