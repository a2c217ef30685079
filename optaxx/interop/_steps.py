"""Converting between a step count and what other frameworks keep in its place."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

Betas = Sequence[float] | None

# Which beta, and how far the exponent runs ahead of the count.
POWERS = {
    "next_b1_power": (0, 1),
    "next_b2_power": (1, 1),
    "b1_powers": (0, 0),
    "b2_powers": (1, 0),
}
_PER_WEIGHT = ("b1_powers", "b2_powers", "rhos")  # Paddle's RAdam repeats these for each weight.


def encode(
    slot: str, count: int, betas: Betas, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Returns the slot after `count` steps."""
    if slot == "count":
        return np.array(count, np.float32)
    if slot == "rhos":
        _, b2 = _readings(betas, 1)
        value = count * b2**count / (1 - b2**count) if count else 1.0
    else:
        which, ahead = POWERS[slot]
        exact, rounded = _readings(betas, which)
        value = (exact if ahead and dtype == np.float64 else rounded) ** (count + ahead)
    return np.full(shape if slot in _PER_WEIGHT else (1,), value, dtype)


def decode(slot: str, key: str, saved: np.ndarray, betas: Betas) -> int | None:
    """Returns the count, or `None` if this slot cannot tell it."""
    if slot == "rhos" or not saved.size:
        return None
    if not (saved.dtype.kind in "iu" or jnp.issubdtype(saved.dtype, jnp.floating)):
        raise ValueError(f"{key!r} is {saved.flat[0]!r}, which is not a number. Pass step=.")
    value = float(saved.flat[0])
    count, slack = value, 0.0
    if slot in POWERS:
        which, ahead = POWERS[slot]
        typed, rounded = _readings(betas, which)
        if not rounded or 0 <= value < np.finfo(np.result_type(saved, np.float32)).tiny:
            return None
        readings = [typed, rounded] if saved.dtype == np.float64 else [rounded]
        counts = [math.log(abs(value)) / math.log(beta) - ahead for beta in readings]
        count, slack = min(counts, key=lambda x: abs(x - np.round(x))), 0.25

    if not (value >= 0 and -slack <= count < 2**31 and abs(count - round(count)) <= slack):
        raise ValueError(
            f"{key!r} is {value:g}, which is not a whole number of steps. Check our optimizer's "
            "betas, or pass step=."
        )
    return round(count)


def _readings(betas: Betas, which: int) -> tuple[float, float]:
    """Returns a beta as it was typed, and in float32. Paddle's float64 kernels use either."""
    if betas is None:
        raise ValueError(
            "A stock optax state lacks what Paddle's powers need: pass betas=(b1, b2)."
        )
    rounded = np.float32(betas[which])
    return float(str(rounded)), float(rounded)
