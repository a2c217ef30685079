"""Their scheduler's position, which is of use only if it counts the optimizer's steps.

A loop may instead tick it once an epoch, or once for each process, and its state does not say so.
"""

import math
from collections.abc import Sequence
from typing import cast

from optaxx.interop._matching import Match, saved_counts
from optaxx.interop._theirs import Settings, Theirs, number, typed_as

_FIRST_SCALE = 2.0**16  # The default of PyTorch's `GradScaler`, which does not save it.


def position(theirs: Theirs, step: int | None, mend: str) -> int:
    """Returns the scheduler's position, or raises unless that agrees with the optimizer's step."""
    scheduler = theirs.scheduler or {}
    if "best" in scheduler:
        raise ValueError("A scheduler that waits for a plateau counts no steps. Leave it out.")
    ticks = number(scheduler, "last_epoch")
    if step is None:
        raise ValueError(f"Their optimizer has no step to check its scheduler against. {mend}")
    if not step <= ticks <= step + _most_skipped(theirs.scaler, step):
        raise ValueError(
            f"The scheduler is at {ticks:.0f}, but the optimizer at step {step}. It may count "
            f"epochs, or tick once for each process. {mend} If it is ahead only by steps that "
            "overflowed, pass the scaler too."
        )
    return int(ticks)


def moved_to(step: int, rates: list[float], found: Match) -> Settings:
    """Returns the template's scheduler as it would be at this step, with the same keys."""
    like = found.theirs
    scheduler = like.scheduler or {}
    mend = "Leave the scheduler out of like, and set its position yourself."
    if "_schedulers" in scheduler:
        raise ValueError(f"A scheduler made of others cannot be set. {mend}")
    counts = [count for count in saved_counts(found).values() if count is not None]
    position(like, max(counts, default=None if like.arrays else 0), mend)

    old_rates = cast(Sequence[object], scheduler.get("_last_lr", rates))
    if len(set(rates)) == 1:  # A flattened checkpoint does not show where equal groups end.
        rates = rates[:1] * len(old_rates)
    if len(rates) != len(old_rates):
        raise ValueError(
            f"The scheduler has {len(old_rates)} rates for {len(rates)} groups. {mend}"
        )
    changes = {
        "last_epoch": step,
        "_step_count": step + 1,
        "_last_lr": list(map(typed_as, old_rates, rates)),
        "last_lr": rates[0],
    }
    if "T_cur" in scheduler:
        changes |= _place_in_cycle(scheduler, step)
    return {key: changes.get(key, x) for key, x in scheduler.items()}


def _most_skipped(scaler: Settings | None, step: int) -> int:
    """Each skip lowers the scale, so there were no more than its fall and its growths allow."""
    if not scaler:
        return 0
    growths = step // number(scaler, "growth_interval", 2000)
    fall = math.log(_FIRST_SCALE / number(scaler, "scale"))
    fall += growths * math.log(number(scaler, "growth_factor", 2))
    return max(round(fall / -math.log(number(scaler, "backoff_factor", 0.5))), 0)


def _place_in_cycle(scheduler: Settings, step: int) -> dict[str, int]:
    """`CosineAnnealingWarmRestarts` goes by the length of its cycle and its step in that."""
    length = int(number(scheduler, "T_0"))
    growth = int(number(scheduler, "T_mult"))
    while growth > 1 and step >= length:
        step = step - length
        length = length * growth
    return {"T_cur": step % length, "T_i": length}
