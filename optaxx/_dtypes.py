"""Arithmetic is float32 or wider; these say what that means for one leaf."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._types import Scalar

_traced_once = functools.partial(jax.jit, inline=True)  # For each shape, as `jnp`'s functions are.


def is_float(x: object) -> bool:
    """Whether a leaf is trained. The others pass through every transformation."""
    dtype = getattr(x, "dtype", None)
    if dtype is None or not hasattr(x, "shape"):
        return isinstance(x, float)
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_integer(x: object) -> bool:
    """Whether a leaf is an integer or a boolean, or an array of them."""
    dtype = getattr(x, "dtype", None)
    return dtype.kind in "iub" if isinstance(dtype, np.dtype) else isinstance(x, int)


def is_half(x: object) -> bool:
    """Whether a leaf is a float narrower than float32."""
    return is_float(x) and dtype_of(x).itemsize < 4


def has_half(tree: object) -> bool:
    """Whether any leaf of a tree is a float narrower than float32."""
    return any(map(is_half, jax.tree.leaves(tree)))


def is_float8(x: object) -> bool:
    """Whether a leaf is a float of a byte or less, which JAX will not add to a wider one."""
    return is_float(x) and dtype_of(x).itemsize == 1


def same_kind(a: jax.Array, b: jax.Array) -> bool:
    """Whether both are complex, both are real floats, or neither is a float."""
    return (is_float(a), jnp.iscomplexobj(a)) == (is_float(b), jnp.iscomplexobj(b))


def dtype_of(x: object) -> np.dtype:
    """Returns the dtype that JAX gives an array or a Python float."""
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", float))


def shape_of(x: object) -> tuple[int, ...]:
    """Returns the shape of an array of any kind, or of a Python number."""
    return tuple(getattr(x, "shape", ()))


def wide_dtype(x: object) -> np.dtype:
    """Returns the leaf's dtype, or float32 if that is wider."""
    return np.dtype(np.float32) if is_half(x) else dtype_of(x)


def widen(x: object) -> jax.Array:
    """Returns the leaf in float32 or wider. It may be the same buffer."""
    if isinstance(x, jax.Array) and x.dtype == np.float32 and not jax.typeof(x).weak_type:
        return x  # The commonest case, in which `asarray` would be a fifth of the time to trace.
    return jnp.asarray(x, wide_dtype(x))


def like(scalar: Scalar, x: jax.Array) -> Scalar:
    """Casts a coefficient so that it does not promote the wide array `x`."""
    if isinstance(scalar, jax.Array | np.ndarray | np.generic):
        return cast(jax.Array, scalar).astype(jnp.finfo(x.dtype).dtype)
    return scalar


def abs_square(x: jax.Array) -> jax.Array:
    """Returns the squared magnitude, of complex numbers too."""
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x * x


@_traced_once
def finite_part(weight: jax.Array) -> jax.Array:
    """Returns a widened weight, or 0 where it is infinite, as in an attention mask.

    No step can move such an entry, but `inf - inf` and `0 * inf` would make it NaN.
    """
    weight = widen(weight)
    # This is `where(isinf(...))`. But each of those is a call, which is slow to compile.
    return jax.lax.select(abs(weight) == jnp.inf, jnp.zeros_like(weight), weight)


@_traced_once
def distance(target: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns the update that takes `weight` to `target`. An infinite weight stays as it is."""
    return jnp.where(jnp.isinf(widen(weight)), 0, target - widen(weight))


@_traced_once
def root(x: jax.Array) -> jax.Array:
    """Returns the square root of a sum of squares.

    At 0 its derivative is 0, where JAX's gives NaN.
    """
    return _root(x)


_root = jax.custom_jvp(lambda x: jnp.sqrt(x))
_root.defjvps(lambda dx, y, _: dx * jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0))
