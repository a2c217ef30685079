"""A choice between two computations."""

from collections.abc import Callable

import jax
import jax.core

from optaxx._foundations.types import T


def either(
    condition: jax.Array, then: Callable[..., T], otherwise: Callable[..., T], *args: object
) -> T:
    """`jax.lax.cond`. Outside `jit` that would compile new functions on every step."""
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, then, otherwise, *args)
    args = jax.tree.map(lambda x: x, args)  # As `cond` does, this drops the notes on any state.
    return then(*args) if condition else otherwise(*args)
