"""Numbers in one byte each, as shares of a scale that bounds their row.

The codes are spaced as a float's values are, with eight in each octave, and evenly next to zero.
A signed code spans 16 octaves. An unsigned one is for squares, and spans 32, which is 16 of their
roots. So a first moment is never coarser than the root of the second one that divides it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._backends import cpu
from optaxx._state.classes import Quantized

_DROPPED = 20  # Of float32's 23 bits of fraction.


def decode(stored: Quantized[jax.Array]) -> jax.Array:
    """The values, in float32."""
    codes, (zero, span) = stored.codes.astype(jnp.int32), _range(stored.codes.dtype)
    # A code is the top bits of a float, counted from `zero`. Less that, code 0 is 0.
    size = ((abs(codes) << _DROPPED) + zero.view(np.int32)).view(jnp.float32) - zero
    return jnp.where(codes < 0, -size, size) * _per_entry(stored.scales / span, codes)


def encode(
    x: jax.Array, scales: jax.Array, dtype: DTypeLike, noise: jax.Array | np.uint32, *, floor: bool
) -> jax.Array:
    """The codes for `dtype`, still in int32, rounded up or down by the noise without bias.

    With `floor`, only zero becomes zero. Unsigned codes leave any sign to the scales.
    """
    x, (zero, span) = _not_differentiable(x.astype(jnp.float32)), _range(dtype)
    size = abs(x) * _per_entry(span / jnp.maximum(abs(scales), np.finfo(np.float32).tiny), x) + zero
    above_zero = size.view(jnp.uint32) - zero.view(np.uint32)
    codes = ((above_zero + (noise >> (32 - _DROPPED))) >> _DROPPED).astype(jnp.int32)
    codes = codes.clip((x != 0).astype(jnp.int32) if floor else None, np.iinfo(dtype).max)
    return jnp.where(x < 0, -codes, codes) if np.iinfo(dtype).min else codes


def largest(x: jax.Array, scales: jax.Array) -> jax.Array:
    """The largest magnitude among the entries that share each scale."""
    axes = tuple(range(scales.ndim, x.ndim))
    # As integers they are in the same order, with NaN on top, and compare faster.
    bits = abs(x).astype(jnp.float32).view(jnp.int32)
    top = cpu.on_one_cpu(lambda x: cpu.fused_max(x, axes), lambda x: x.max(axes), bits)
    return top.view(jnp.float32)


def power_above(x: jax.Array) -> jax.Array:
    """The least power of two that is not below `x`, give or take the rounding of a `decode`."""
    bits = (x.view(jnp.uint32) + np.uint32(0x7FFFF0)) & np.uint32(0x7F800000)
    return jnp.where(jnp.isfinite(x), bits.view(jnp.float32), x)


def _range(dtype: DTypeLike) -> tuple[np.float32, np.float32]:
    """Code 0 stands for the first of these floats, and the last code for their sum."""
    count = np.iinfo(dtype).max + 1
    zero = np.float32(2.0 ** -(count // 8))
    return zero, np.float32(15 / 16) - zero


def _per_entry(by_row: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(by_row, tuple(range(by_row.ndim, x.ndim)))


@jax.custom_jvp
def _not_differentiable(x: jax.Array) -> jax.Array:
    return x


@_not_differentiable.defjvp
def _refuse(*_: object) -> tuple[jax.Array, jax.Array]:
    raise TypeError(
        "An update with state_dtype=int8 cannot be differentiated, since integers carry no "
        "derivative. Use bfloat16 or float32 state."
    )
