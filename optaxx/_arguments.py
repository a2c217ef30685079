"""Argument checks. Python numbers are checked; JAX arrays, which may be traced, pass."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import NoReturn, TypedDict, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxx._types import Scalar, Schedule, T


class Bounds(TypedDict, total=False):
    """The keywords of `check_number`."""

    at_least: float | None
    above: float | None
    at_most: float | None
    below: float | None


def check_number(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = math.inf,
) -> Scalar:
    """Returns `value` as a Python float (which promotes nothing) or a JAX scalar."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}.")
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray):
        value = value.item()
    if callable(value):
        raise TypeError(
            f"{name} must be a number, got {value!r}. To give it a schedule, wrap the optimizer's "
            "function in optax.inject_hyperparams."
        )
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


def check_integer(name: str, value: object, *, at_least: int) -> int | jax.Array:
    """Like `check_number`, for a whole one."""
    checked = check_number(name, value, at_least=at_least, below=2**31)
    if isinstance(checked, jax.Array):
        return checked
    if not float(checked).is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}.")
    return int(checked)


def check_precise(name: str, value: object, **bounds: Unpack[Bounds]) -> Scalar:
    """Like `check_number`, for a value that half precision would ruin."""
    if isinstance(value, jax.Array) and value.dtype in (jnp.float16, jnp.bfloat16):
        raise ValueError(
            f"{name} is a {value.dtype} array, too coarse to hold it (bfloat16 rounds "
            "0.999 to 1, float16 rounds 1e-8 to 0). With optax.inject_hyperparams, "
            "pass hyperparam_dtype=jnp.float32."
        )
    return check_number(name, value, **bounds)


def check_optional(name: str, value: object, default: float) -> Scalar:
    """Checks a number that is not negative. It returns `default` for `None`.

    `optax.inject_hyperparams` saves every argument whose default is a number. So one that is added
    to a released function defaults to `None`, and older checkpoints still fit.
    """
    return default if value is None else check_number(name, value, at_least=0)


def check_decay_rate(name: str, value: object) -> Scalar:
    """Checks the rate of a moving average, which lies in [0, 1)."""
    value = check_precise(name, value, at_least=0, below=1)
    if isinstance(value, jax.Array):
        # At exactly 1, bias correction is 0/0. Just below, it gives the limit: a mean.
        value = value.astype(jnp.result_type(value, float))
        return jnp.where(value == 1, 1 - jnp.finfo(value.dtype).epsneg, value)
    return value


def check_epsilon(value: object) -> Scalar:
    """Checks `eps`, and keeps it from being 0, which makes 0/0 of an idle weight."""
    value = check_precise("eps", value, at_least=0)
    tiny = float(np.finfo(np.float32).tiny)
    if isinstance(value, jax.Array):
        return jnp.maximum(value, tiny)
    return value or tiny


def check_schedule(name: str, value: optax.ScalarOrSchedule) -> Schedule:
    """Returns a non-negative number or a schedule, as a schedule."""
    if callable(value):
        return cast(Schedule, value)
    constant = check_number(name, value, at_least=0)
    return lambda count: constant


def check_boolean(name: str, value: object) -> bool:
    """Checks a switch, since the string "false" would be true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[T]) -> T:
    """Checks that `value` is one of `choices`."""
    if not isinstance(value, str | int) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return next(choice for choice in choices if choice == value)


def is_zero(value: Scalar) -> bool:
    """Whether `value` is known to be 0 before tracing."""
    return not isinstance(value, jax.Array) and value == 0


def left_to_optax(module: str) -> Callable[[str], NoReturn]:
    """Returns a module's `__getattr__`, which points to optax for the names that it has."""

    def missing(name: str) -> NoReturn:
        theirs = optax.losses if module.endswith("losses") else optax
        advice = f" Use {theirs.__name__}.{name}, which works together with optaxx."
        known = name in dir(theirs) and not name.startswith("_")
        raise AttributeError(f"module {module!r} has no attribute {name!r}." + advice * known)

    return missing
