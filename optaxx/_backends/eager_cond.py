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


def in_place_if(condition: jax.Array, change: Callable[[T], T], arrays: T) -> T:
    """Returns `change(arrays)` if the condition holds. Otherwise a `cond` would copy the arrays."""
    if not isinstance(condition, jax.core.Tracer):
        return change(arrays) if condition else arrays

    def once(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        is_due, old = carry
        return ~is_due, change(old)

    return jax.lax.while_loop(lambda carry: carry[0], once, (condition, arrays))[1]
