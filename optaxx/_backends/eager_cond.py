"""A choice between two computations."""

from collections.abc import Callable

import jax
import jax.core

from optaxx._types import T


def either(
    condition: jax.Array, then: Callable[..., T], otherwise: Callable[..., T], *args: object
) -> T:
    """Does what `jax.lax.cond` does. Outside `jit`, that would compile anew on every step."""
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, then, otherwise, *args)
    return then(*args) if condition else otherwise(*args)
