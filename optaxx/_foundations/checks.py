"""Argument checks. Python numbers are checked; JAX arrays, which may be traced, pass."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

Scalar: TypeAlias = float | jax.Array


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = math.inf,
) -> Any:
    """Returns `value` as a Python float (which promotes nothing) or a JAX scalar."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}.")
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    x = float(value)
    for broken, rule in (
        (math.isnan(x), "a number"),
        (at_least is not None and x < at_least, f"at least {at_least}"),
        (above is not None and x <= above, f"above {above}"),
        (at_most is not None and x > at_most, f"at most {at_most}"),
        (below is not None and x >= below, f"below {below}"),
    ):
        if broken:
            raise ValueError(f"{name} must be {rule}, got {value}.")
    return x


def integer(name: str, value: Any, *, at_least: int) -> Any:
    """Like `number`, for a whole one."""
    checked = number(name, value, at_least=at_least, below=2**31)
    if isinstance(checked, jax.Array):
        return checked
    if not checked.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}.")
    return int(checked)


def precise(name: str, value: Any, **bounds: Any) -> Any:
    """Like `number`, for a value that half precision would ruin."""
    if isinstance(value, jax.Array) and value.dtype in (jnp.float16, jnp.bfloat16):
        raise ValueError(
            f"{name} is a {value.dtype} array, too coarse to hold it (bfloat16 rounds "
            "0.999 to 1, float16 rounds 1e-8 to 0). With optax.inject_hyperparams, "
            "pass hyperparam_dtype=jnp.float32."
        )
    return number(name, value, **bounds)


def decay_rate(name: str, value: Any) -> Any:
    """Checks the rate of a moving average, which lies in [0, 1)."""
    value = precise(name, value, at_least=0, below=1)
    if isinstance(value, jax.Array):
        # At exactly 1, bias correction is 0/0. Just below, it gives the limit: a mean.
        value = value.astype(jnp.result_type(value, float))
        return jnp.where(value == 1, 1 - jnp.finfo(value.dtype).epsneg, value)
    return value


def epsilon(value: Any) -> Any:
    """Checks `eps`, and keeps it from being 0, which makes 0/0 of an idle weight."""
    value = precise("eps", value, at_least=0)
    tiny = float(np.finfo(np.float32).tiny)
    if isinstance(value, jax.Array):
        return jnp.maximum(value, tiny)
    return value or tiny


def schedule(name: str, value: Any) -> Callable[[Any], Any]:
    """Returns a non-negative number or a schedule, as a schedule."""
    if callable(value):
        return value
    constant = number(name, value, at_least=0)
    return lambda count: constant


def boolean(name: str, value: Any) -> bool:
    """Checks a switch, since the string "false" would be true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks that `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return value


def transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """Returns anything with `init` and `update` as a transformation that takes keywords."""
    if isinstance(value, optax.MultiSteps):  # It forwards keywords, but does not say so.
        return optax.GradientTransformationExtraArgs(*value.gradient_transformation())  # pyright: ignore[reportArgumentType]
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be a gradient transformation, such as adam(1e-3), got {value!r}."
        )
    return optax.with_extra_args_support(value)


def is_zero(value: Scalar) -> bool:
    """Whether `value` is known to be 0 before tracing."""
    return not isinstance(value, jax.Array) and value == 0
