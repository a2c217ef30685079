"""Deciding when a run is over."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax.typing import ArrayLike

from optaxx._arguments import check_number
from optaxx._monitoring import progress
from optaxx._state.classes import Progress, StoppingState


class StopReason(enum.IntEnum):
    """The values of `state.reason`. Only `NONE` is false."""

    NONE = 0
    TIME = 1
    LOSS = 2
    SCORE = 3

    @classmethod
    def _missing_(cls, value: object) -> StopReason | None:
        # Not every Python looks an unhashable value, such as an array, up by equality.
        return next((reason for reason in cls if reason.value == value), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    """Stopping rules, as pure functions of a small state that you save with the run.

    A rule fires when its count exceeds its limit, so a patience of N takes N + 1 bad
    evaluations. Ties and NaNs are bad. The state has `reason` (a `StopReason`), `hours`,
    and `loss` and `score`, each with `best`, `since_best` and `is_best`.

    Args:
        max_hours: The limit on the time, counting that before a resume.
        loss_patience: The limit on evaluations with no lower loss.
        score_patience: The limit on evaluations with no higher score.
        min_delta: A smaller gain of either is no improvement, and does not become the best.

    Raises:
        ValueError: If a limit is negative. `None` turns a rule off.

    Examples:
        >>> stopping = EarlyStopping(max_hours=8, loss_patience=1)
        >>> state = stopping.init()
        >>> clock = stopping.clock(state)
        >>> for loss in (2.0, 1.0, 1.0, 1.5):
        ...     state = stopping.update(state, loss=loss, hours=clock())
        >>> print(StopReason(state.reason).name, state.loss.best)
        LOSS 1.0
    """

    max_hours: float | None = None
    loss_patience: int | None = None
    score_patience: int | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if self.max_hours is not None:
            check_number("max_hours", self.max_hours, at_least=0, below=None)
        progress.check_patience("loss_patience", self.loss_patience)
        progress.check_patience("score_patience", self.score_patience)
        check_number("min_delta", self.min_delta, at_least=0)

    def init(self) -> StoppingState:
        """Returns the state of a new run."""
        reason = jnp.zeros((), jnp.int32)
        hours = jnp.zeros((), jnp.float32)
        return StoppingState(reason, hours, progress.start("min"), progress.start("max"))

    def clock(self, state: StoppingState) -> Callable[[], float]:
        """Starts a clock that reads the run's hours, going on from those in `state`."""
        before = float(state.hours)
        start = time.monotonic()
        return lambda: before + (time.monotonic() - start) / 3600

    def update(
        self,
        state: StoppingState,
        *,
        hours: ArrayLike | None = None,
        loss: ArrayLike | None = None,
        score: ArrayLike | None = None,
    ) -> StoppingState:
        """Records a new loss, score or time, and returns the new state. It works under `jit`.

        `is_best` is true only for a value given in this call. The reason is decided afresh,
        so a stopped run can resume under wider limits. With `max_hours`, it raises without `hours`,
        unless an earlier call outside `jit` gave them.
        """
        has_been_told = not isinstance(state.hours, jax.core.Tracer) and state.hours > 0
        if self.max_hours is not None and hours is None and not has_been_told:
            raise ValueError(
                "max_hours cannot fire unless update is told the time. Start clock = "
                "stopping.clock(state) before the loop, and pass hours=clock()."
            )

        def advance(old: Progress, name: str, value: ArrayLike | None, mode: str) -> Progress:
            if value is None:
                return old._replace(is_best=jnp.zeros((), bool))
            return progress.record(old, name, value, mode, self.min_delta)

        now = state.hours if hours is None else jnp.asarray(hours, jnp.float32)
        losses = advance(state.loss, "loss", loss, "min")
        scores = advance(state.score, "score", score, "max")
        fired = [
            progress.exceeds(now, self.max_hours),
            progress.exceeds(losses.since_best, self.loss_patience),
            progress.exceeds(scores.since_best, self.score_patience),
        ]
        reason = jnp.select(fired, [int(r) for r in StopReason if r]).astype(jnp.int32)
        return StoppingState(reason, now, losses, scores)
