"""Numbers in one byte each, as shares of a scale that bounds their row.

The codes are spaced as a float's values are, with eight in each octave, and evenly next to zero.
A signed code spans 16 octaves. An unsigned one is for squares, and spans 32, which is 16 of their
roots. So a first moment is never coarser than the root of the second one that divides it.

There are three codecs. All store a `Quantized`, and `formats.codec_for` says which a field has.

| Codec | Is for | Codes |
|---|---|---|
| `SIGNED` | Our rules' means and magnitudes | int8 |
| `UNSIGNED` | Our rules' squares | uint8 |
| `BY_ROW` | Any other rule's state | int8 |

`compact_state` does not know which of a stock rule's arrays are squares. So `BY_ROW` gives a row
unsigned codes, in the same bytes, whenever it has no negative value. Its scale is then negative.
"""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._backends import cpu
from optaxx._precision.storage.rounding_noise import NEAREST
from optaxx._state.classes import Quantized

_DROPPED = 20  # Of float32's 23 bits of fraction.
_Float = jax.Array | np.float32
_Noise = jax.Array | np.uint32


@dataclasses.dataclass(frozen=True)
class ByDtype:
    """A codec in which the dtype says whether the codes have a sign."""

    dtype: np.dtype

    def decode(self, stored: Quantized[jax.Array]) -> jax.Array:
        """Returns the values, in float32."""
        codes = stored.codes.astype(jnp.int32)
        zero, span = _range(self.dtype)
        return _values(codes, zero) * _per_entry(stored.scales / span, codes)

    def encode(self, x: jax.Array, scales: jax.Array, noise: _Noise, *, floor: bool) -> jax.Array:
        """Returns the codes, still in int32, rounded up or down by the noise without bias.

        With `floor`, only zero becomes zero.
        """
        x = _not_differentiable(x.astype(jnp.float32))
        zero, span = _range(self.dtype)
        limits = np.iinfo(self.dtype)
        least = (x != 0).astype(jnp.int32) if floor else None
        codes = _magnitudes(x, _per_entry(scales, x), zero, span, noise).clip(least, limits.max)
        if limits.min < 0:
            codes = jnp.where(x < 0, -codes, codes)
        return codes

    def to_nearest(self, x: jax.Array, sample: jax.Array, row_axes: int) -> Quantized[jax.Array]:
        """Rounds floats to nearest. The scales are those of `sample`, which may be `x` itself."""
        axes = tuple(range(row_axes, x.ndim))
        scales = abs(sample.astype(jnp.float32)).max(axes)
        return Quantized(self.encode(x, scales, NEAREST, floor=True).astype(self.dtype), scales)


class ByRow:
    """A codec in which the sign of each row's scale says whether its codes have a sign."""

    dtype = np.dtype("int8")

    def decode(self, stored: Quantized[jax.Array]) -> jax.Array:
        """Returns the values, in float32."""
        is_unsigned, zero, span = _range_by_row(stored.scales, stored.codes)
        codes = stored.codes.astype(jnp.int32)
        codes = jnp.where(is_unsigned, codes & 255, codes)
        return _values(codes, zero) * (_per_entry(abs(stored.scales), codes) / span)

    def scales(self, bounds: jax.Array, has_negative: jax.Array) -> jax.Array:
        """Returns the scales of rows with these bounds on their magnitudes."""
        return jnp.where(has_negative, bounds, -bounds)

    def encode(self, x: jax.Array, scales: jax.Array, noise: _Noise) -> jax.Array:
        """Returns the codes. An unsigned row may be a divisor, so there only zero becomes zero."""
        x = _not_differentiable(x.astype(jnp.float32))
        is_unsigned, zero, span = _range_by_row(scales, x)
        least = (is_unsigned & (x != 0)).astype(jnp.int32)
        most = jnp.where(is_unsigned, 255, 127)
        codes = _magnitudes(x, _per_entry(scales, x), zero, span, noise).clip(least, most)
        return jnp.where((x < 0) & ~is_unsigned, -codes, codes).astype(jnp.int8)

    def to_nearest(self, x: jax.Array, sample: jax.Array, row_axes: int) -> Quantized[jax.Array]:
        """Rounds floats to nearest. The scales are those of `sample`, which may be `x` itself."""
        axes = tuple(range(row_axes, x.ndim))
        scales = self.scales(abs(sample.astype(jnp.float32)).max(axes), (sample < 0).any(axes))
        return Quantized(self.encode(x, scales, NEAREST), scales)


Codec: TypeAlias = ByDtype | ByRow

SIGNED = ByDtype(np.dtype("int8"))
UNSIGNED = ByDtype(np.dtype("uint8"))
BY_ROW = ByRow()


def extent(x: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the largest magnitude under each scale, and whether any entry there is negative."""
    bits = _not_differentiable(abs(x)).view(jnp.int32)
    axes = tuple(range(scales.ndim, x.ndim))
    top, negative = cpu.on_one_cpu(
        lambda both: cpu.max_and_any(both[0], both[1], axes),
        lambda both: (both[0].max(axes), both[1].any(axes)),
        (bits, x < 0),
    )
    return top.view(jnp.float32), negative


def largest(x: jax.Array, scales: jax.Array) -> jax.Array:
    """Returns the largest magnitude among the entries that share each scale."""
    axes = tuple(range(scales.ndim, x.ndim))
    # As integers they are in the same order, with NaN on top, and compare faster.
    bits = abs(x).astype(jnp.float32).view(jnp.int32)
    top = cpu.on_one_cpu(lambda x: cpu.fused_max(x, axes), lambda x: x.max(axes), bits)
    return top.view(jnp.float32)


def power_above(x: jax.Array) -> jax.Array:
    """Returns the least power of two that is not below `x`, give or take a `decode`'s rounding."""
    bits = (x.view(jnp.uint32) + np.uint32(0x7FFFF0)) & np.uint32(0x7F800000)
    return jnp.where(jnp.isfinite(x), bits.view(jnp.float32), x)


def _range(dtype: DTypeLike) -> tuple[np.float32, np.float32]:
    """Returns two floats. Code 0 stands for the first, and the last code for their sum."""
    count = np.iinfo(dtype).max + 1
    zero = np.float32(2.0 ** -(count // 8))
    return zero, np.float32(15 / 16) - zero


def _range_by_row(scales: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns whether each row is unsigned, and its `_range`."""
    is_unsigned = _per_entry(jnp.signbit(scales), x)
    unsigned_zero, unsigned_span = _range(np.uint8)
    signed_zero, signed_span = _range(np.int8)
    zero = jnp.where(is_unsigned, unsigned_zero, signed_zero)
    span = jnp.where(is_unsigned, unsigned_span, signed_span)
    return is_unsigned, zero, span


def _values(codes: jax.Array, zero: _Float) -> jax.Array:
    """Decodes magnitudes. A code is the top bits of a float, counted from `zero`."""
    size = ((abs(codes) << _DROPPED) + zero.view(np.int32)).view(jnp.float32) - zero
    return jnp.where(codes < 0, -size, size)


def _magnitudes(
    x: jax.Array, scales: jax.Array, zero: _Float, span: _Float, noise: _Noise
) -> jax.Array:
    """Returns the code of each magnitude, in int32, before any limit."""
    size = abs(x) * (span / jnp.maximum(abs(scales), np.finfo(np.float32).tiny)) + zero
    above_zero = size.view(jnp.uint32) - zero.view(np.uint32)
    return ((above_zero + (noise >> (32 - _DROPPED))) >> _DROPPED).astype(jnp.int32)


def _per_entry(by_row: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(by_row, tuple(range(by_row.ndim, x.ndim)))


@jax.custom_jvp
def _not_differentiable(x: jax.Array) -> jax.Array:
    return x


@_not_differentiable.defjvp
def _refuse(*_: object) -> tuple[jax.Array, jax.Array]:
    raise TypeError(
        "An update with int8 state cannot be differentiated, since integers carry no "
        "derivative. Use bfloat16 or float32 state."
    )
