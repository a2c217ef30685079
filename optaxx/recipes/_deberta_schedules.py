"""DeBERTa's six schedules, jumps included."""

import math

import jax
import jax.numpy as jnp

from optaxx._arguments import check_choice
from optaxx._rules.schedules import DECAYS
from optaxx._types import Schedule

NAMES = (
    "warmup_linear",
    "warmup_linear_shift",
    "warmup_cosine",
    "warmup_linear_cosine",
    "warmup_cyclic_linear_cosine",
    "warmup_constant",
)


def multiplier(name: str, total: int, proportion: float, ends: float) -> Schedule:
    """Returns the share of the learning rate after `count` updates."""
    check_choice("lr_schedule", name, NAMES)
    if total <= 0:
        return lambda count: 1.0
    if ends and name in ("warmup_cosine", "warmup_constant"):
        raise ValueError(
            f"lr_schedule_ends={ends} would have no effect, since DeBERTa's {name} ignores it. "
            "Leave it out, or choose another lr_schedule, such as warmup_linear_cosine."
        )
    w = proportion / total if proportion >= 1 else proportion
    if not (0 <= w < 1 or w == -1):
        raise ValueError(
            "warmup_proportion must be a share below 1, or a number of steps below "
            f"total_steps={total}, got {proportion}."
        )
    # The first step past warmup, by the original's float64 test `i / total < w`.
    near = max(math.floor(w * total) - 1, 0)
    warm = next(i for i in range(near, total + 1) if i / total >= w)

    def schedule(count: jax.Array) -> jax.Array:
        i = jnp.minimum(count, total - 1)  # The original would start over.
        x = i.astype(float) / total
        y = (x - w) / (1 - w)
        left = {
            "warmup_linear": lambda: DECAYS["linear"](x),
            "warmup_linear_shift": lambda: DECAYS["linear"](y),
            "warmup_cosine": lambda: DECAYS["cosine"](x),
            "warmup_linear_cosine": lambda: DECAYS["cosine"](y),
            "warmup_cyclic_linear_cosine": lambda: _cyclic(i, total, w),
            "warmup_constant": lambda: 1.0,
        }[name]()
        return jnp.where(i < warm, x / (w or 1), ends + (1 - ends) * left)

    return schedule


def _cyclic(i: jax.Array, total: int, w: float) -> jax.Array:
    rest = total - int(total * w)
    period = max(rest // 4, 1)  # The original divides by zero in a run this short.
    k, phase = jnp.divmod(i - int(rest * w), period)
    k = k.astype(float)
    phase = phase.astype(float)
    return jnp.maximum(0, 1 - k / 4 + (jnp.cos(jnp.pi * phase / period) - 1) / 8)
