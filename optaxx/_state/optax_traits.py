"""The traits of stock optax's states."""

import dataclasses
import functools

import jax
import optax

from optaxx._state.classes import LearningRateState
from optaxx._state.traits import Does, Traits

ADAM_FAMILY = "adam, adamax or radam"
"""Optax keeps the moments of all three in one type of state."""

_AVERAGES = Traits(Does.KEEPS_GRADIENTS)
_WHOLE = Does.KEEPS_GRADIENTS | Does.NEEDS_WHOLE_TABLE
_COUNT = ("count",)


@functools.cache  # Not built on import, which would start JAX before the user has set it up.
def _table() -> dict[type, Traits]:
    # Optax does not export these.
    wrapped_schedule = type(optax.schedules.WrappedSchedule(abs).init())
    decay_schedule = type(optax.add_decayed_weights(abs).init(()))
    counted_rms = type(optax.scale_by_rms(bias_correction=True).init(()))
    counted_stddev = type(optax.scale_by_stddev(bias_correction=True).init(()))

    return {
        # Rules
        optax.ScaleByAdamState: Traits(
            Does.KEEPS_GRADIENTS, steps=_COUNT, together=_COUNT, moments=ADAM_FAMILY
        ),
        optax.TraceState: Traits(Does.KEEPS_GRADIENTS, moments="momentum"),
        **dict.fromkeys(
            (
                optax.ScaleByAmsgradState,
                optax.ScaleByBeliefState,
                optax.ScaleByLionState,
                optax.ScaleByNovogradState,
                optax.EmaState,
                counted_rms,
                counted_stddev,
            ),
            Traits(Does.KEEPS_GRADIENTS, steps=_COUNT, together=_COUNT),
        ),
        optax.ScaleByAdanState: Traits(Does.KEEPS_GRADIENTS, steps=("t",), together=("t",)),
        optax.ScaleByAdaDeltaState: _AVERAGES,
        optax.ScaleByRmsState: _AVERAGES,
        optax.ScaleByRssState: Traits(Does.KEEPS_GRADIENTS, moments="adagrad"),
        optax.ScaleByRStdDevState: _AVERAGES,
        optax.FactoredState: Traits(_WHOLE, steps=_COUNT, together=_COUNT),
        optax.ScaleByLBFGSState: Traits(_WHOLE),  # Its count says how much of its memory is filled.
        optax.ScaleBySM3State: Traits(_WHOLE),
        optax.ApplyEvery: Traits(Does.KEEPS_GRADIENTS | Does.PERIODIC),
        # Schedules
        optax.ScaleByScheduleState: Traits(Does.CHANGES_UPDATES, steps=_COUNT),
        optax.AddNoiseState: Traits(Does.CHANGES_UPDATES, steps=_COUNT),
        decay_schedule: Traits(Does.CHANGES_UPDATES, steps=_COUNT),
        optax.contrib.ReduceLROnPlateauState: Traits(Does.CHANGES_UPDATES),
        wrapped_schedule: Traits(steps=_COUNT),
        # Wrappers
        optax.InjectStatefulHyperparamsState: Traits(steps=_COUNT),
        optax.MaskedState: Traits(Does.COVERS_SOME),
        optax.PartitionState: Traits(Does.COVERS_SOME),
        optax.ApplyIfFiniteState: Traits(Does.GATES),
        optax.ConditionallyMaskState: Traits(Does.GATES | Does.CHANGES_UPDATES, steps=("step",)),
        optax.ConditionallyTransformState: Traits(
            Does.GATES | Does.CHANGES_UPDATES, steps=("step",)
        ),
        optax.MultiStepsState: Traits(
            Does.GATES | Does.PERIODIC, steps=("gradient_step",), together=("mini_step",)
        ),
    }


def traits_of(state: object) -> Traits:
    """What the table says of a state, and what its fields add to that."""
    table = _table()
    known = next((table[t] for t in type(state).__mro__ if t in table), Traits(Does.UNKNOWN))
    match state:
        case optax.ScaleByAdamState(count=count) | optax.ScaleByScheduleState(count=count):
            return _with_metrics(known, step=count)
        case optax.MultiStepsState():
            if not jax.tree.leaves(state.skip_state):  # It has no overflow check of its own.
                known = dataclasses.replace(known, does=known.does | Does.KEEPS_GRADIENTS)
            return _with_metrics(known, step=state.gradient_step)
        case optax.InjectStatefulHyperparamsState(hyperparams={"learning_rate": rate}):
            inside = jax.tree.leaves(state.inner_state, is_leaf=_is_our_rate)
            if not any(map(_is_our_rate, inside)):
                return _with_metrics(known, learning_rate=rate)
        case tuple() if known.does == Does.UNKNOWN and "count" in getattr(state, "_fields", ()):
            if type(state).__module__.startswith("optax."):  # As in `optax.contrib`.
                return dataclasses.replace(known, steps=_COUNT)
    return known


def _with_metrics(known: Traits, **metrics: object) -> Traits:
    return dataclasses.replace(known, metrics=lambda: metrics)


def _is_our_rate(x: object) -> bool:
    return isinstance(x, LearningRateState)
