"""The types that transformations are written in."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax

Scalar: TypeAlias = float | jax.Array
"""A Python number, which is checked, or a JAX scalar, which may be traced."""

Schedule: TypeAlias = Callable[[jax.Array], Scalar]

Tree: TypeAlias = object
"""Any pytree. Its structure is the user's, so only tree functions may look inside."""

Shape: TypeAlias = tuple[int, ...]

T = TypeVar("T")

ByPath: TypeAlias = dict[str, jax.Array] | jax.Array
"""An array for each of some leaves. See `leaves.by_path`."""
