"""Counting the evaluations since the best one."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_integer
from optaxx._state.classes import Progress
from optaxx._types import Scalar


def start(mode: str) -> Progress:
    """Returns the progress before any evaluation."""
    worst = jnp.array(jnp.inf if mode == "min" else -jnp.inf, jnp.float32)
    return Progress(worst, jnp.zeros((), jnp.int32), jnp.zeros((), bool))


def record(
    progress: Progress, name: str, value: ArrayLike, mode: str, min_delta: Scalar
) -> Progress:
    """Records an evaluation. Only a gain of more than `min_delta` counts, which a NaN never is."""
    value = jnp.asarray(value, jnp.float32)
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}.")
    gain = progress.best - value if mode == "min" else value - progress.best
    better = gain > min_delta
    since = jnp.where(better, 0, optax.safe_increment(progress.since_best))
    return Progress(jnp.where(better, value, progress.best), since, better)


def check_patience(name: str, patience: int | jax.Array | None) -> int | jax.Array | None:
    """Checks a whole number from 0 up, or `None` for no limit."""
    return None if patience is None else check_integer(name, patience, at_least=0)


def exceeds(count: jax.Array, limit: Scalar | None) -> jax.Array:
    """Whether `count` is past a limit that may be `None`."""
    return jnp.zeros((), bool) if limit is None else count > limit
