"""The state of every transformation.

Users' checkpoints hold these trees, so the fields' names, order and dtypes are a file
format. A change needs a new format version and a migration.
"""

from typing import Any, NamedTuple

import jax
import optax

from optaxx._foundations.display import readable


@readable
class AdamState(NamedTuple):
    count: jax.Array
    mu: optax.Updates
    nu: optax.Updates
    betas: jax.Array  # (b1, b2), which an export needs for Paddle's powers.


@readable
class AdamaxState(NamedTuple):
    count: jax.Array
    mu: optax.Updates
    nu: optax.Updates  # The infinity norm.
    betas: jax.Array


@readable
class RAdamState(NamedTuple):
    count: jax.Array
    mu: optax.Updates
    nu: optax.Updates
    betas: jax.Array


@readable
class MomentumState(NamedTuple):
    count: jax.Array
    trace: optax.Updates


@readable
class TrustRatioState(NamedTuple):
    trust_ratios: Any  # Of the last step, by path.


@readable
class LearningRateState(NamedTuple):
    count: jax.Array
    last_rate: jax.Array  # Before the first step, the rate that it will use.


@readable
class DeferredState(NamedTuple):
    rate_state: LearningRateState
    trace: optax.Updates
    since: Any  # For each row, the step count at which it was current; by path.
    ring: jax.Array  # See `backlog`.
    settled_at: jax.Array  # The step count at which every row was.
    stale_rows: jax.Array  # Rows whose gradient came before their catch-up, in all.


@readable
class ClipState(NamedTuple):
    grad_norm: jax.Array  # Before clipping.


@readable
class SkipState(NamedTuple):
    skipped: jax.Array  # Whether the last step was.
    skipped_steps: jax.Array
    grad_norm: jax.Array
    inner_state: optax.OptState


@readable
class LossScaleState(NamedTuple):
    loss_scale: jax.Array
    good_steps: jax.Array  # Since the scale last changed.
    stuck_steps: jax.Array  # Overflows in a row at `min_scale`.
    skip_state: SkipState


@readable
class MasterState(NamedTuple):
    master: optax.Params  # `None` for a leaf that is already wide.
    inner_state: optax.OptState


@readable
class StaticScaleState(NamedTuple):
    loss_scale: jax.Array


@readable
class LookaheadState(NamedTuple):
    phase: jax.Array  # Steps since the last sync.
    slow: optax.Params  # Unused at phase 0, where the weights themselves are the slow ones.
    inner_state: optax.OptState


@readable
class PruneState(NamedTuple):
    count: jax.Array | None  # `None` if the masks are fixed.
    pruned: Any  # `None` for a leaf that is spared.
    inner_state: optax.OptState


@readable
class Progress(NamedTuple):
    best: jax.Array
    since_best: jax.Array
    is_best: jax.Array


@readable
class PlateauState(NamedTuple):
    scale: jax.Array
    progress: Progress


@readable
class StoppingState(NamedTuple):
    reason: jax.Array
    hours: jax.Array
    loss: Progress
    score: Progress


@readable
class FrozenState(NamedTuple):
    pass


@readable
class LazyState(NamedTuple):
    inner_state: optax.OptState


COUNTS_STEPS = (
    AdamState,
    AdamaxState,
    RAdamState,
    MomentumState,
    LearningRateState,
    optax.ScaleByAdamState,
    optax.ScaleByScheduleState,
)
"""States whose `count` is the number of steps applied."""
