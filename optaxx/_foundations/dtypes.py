"""Arithmetic is float32 or wider; these say what that means for one leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_float(x: Any) -> bool:
    """Whether a leaf is trained. The others pass through every transformation."""
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return bool(jnp.issubdtype(x.dtype, jnp.inexact))
    return isinstance(x, float)


def is_half(x: Any) -> bool:
    """Whether a leaf is a float narrower than float32."""
    return is_float(x) and dtype_of(x).itemsize < 4


def dtype_of(x: Any) -> np.dtype:
    """The dtype that JAX gives an array or a Python float."""
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", float))


def wide_dtype(x: Any) -> np.dtype:
    """The leaf's dtype, or float32 if that is wider."""
    return np.dtype(np.float32) if is_half(x) else dtype_of(x)


def widen(x: Any) -> jax.Array:
    """The leaf in float32 or wider. It may be the same buffer."""
    return jnp.asarray(x, wide_dtype(x))


def like(scalar: Any, x: Any) -> Any:
    """Casts a coefficient so that it does not promote the wide array `x`."""
    if isinstance(scalar, jax.Array | np.ndarray | np.generic):
        return scalar.astype(jnp.finfo(x.dtype).dtype)
    return scalar


def abs_square(x: jax.Array) -> jax.Array:
    """The squared magnitude, of complex numbers too."""
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x * x
