"""Converting between a step count and what other frameworks keep in its place."""

import math
from collections.abc import Sequence

import numpy as np

Betas = Sequence[float] | None

# Which beta, and how far the exponent runs ahead of the count.
_POWERS = {
    "next_b1_power": (0, 1),
    "next_b2_power": (1, 1),
    "b1_powers": (0, 0),
    "b2_powers": (1, 0),
}
_PER_WEIGHT = ("b1_powers", "b2_powers", "rhos")  # Paddle's RAdam repeats these for each weight.


def encode(
    slot: str, count: int, betas: Betas, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """The slot after `count` steps."""
    if slot == "count":
        return np.array(count, np.float32)
    if slot == "rhos":
        b2 = _beta(betas, 1)
        value = count * b2**count / (1 - b2**count) if count else 1.0
    else:
        which, ahead = _POWERS[slot]
        value = _beta(betas, which) ** (count + ahead)
    return np.full(shape if slot in _PER_WEIGHT else (1,), value, dtype)


def decode(slot: str, key: str, saved: np.ndarray, betas: Betas) -> int | None:
    """The count, or `None` if this slot cannot tell it."""
    if slot == "rhos" or not saved.size:
        return None
    count = value = float(saved.flat[0])
    if slot != "count":
        which, ahead = _POWERS[slot]
        beta = _beta(betas, which)
        if not beta or 0 <= value < np.finfo(np.result_type(saved, np.float32)).tiny:
            return None
        count = math.log(value) / math.log(beta) - ahead if value > 0 else math.nan
    slack = 0 if slot == "count" else 0.25
    if not (-slack <= count < 2**31 and abs(count - round(count)) <= slack):
        raise ValueError(
            f"{key!r} is {value:g}, which is no whole number of steps"
            + ("." if slot == "count" else f" with betas {betas}.")
            + " Check the optimizer's settings, or pass step=."
        )
    return round(count)


def _beta(betas: Betas, which: int) -> float:
    if betas is None:
        raise ValueError(
            "A stock optax state lacks what Paddle's powers need: pass betas=(b1, b2)."
        )
    return float(np.float32(betas[which]))  # As Paddle rounds it.
