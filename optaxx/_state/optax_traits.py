"""What stock optax's states would say about themselves, if they could."""

import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp
import optax

from optaxx._state.classes import LearningRateState
from optaxx._state.traits import Does, Gate, Holds, Traits
from optaxx._types import Tree

ADAM_FAMILY = "adam, adamax or radam"
"""Optax keeps the moments of all three in one type of state."""

_AVERAGES = Traits(Does.KEEPS_GRADIENTS)
_WHOLE = Does.KEEPS_GRADIENTS | Does.NEEDS_WHOLE_TABLE
_COUNT = ("count",)

# By the name of the class, since optax does not export them all.
_FIELDS = {
    "ScaleByAdamState": {"mu": Holds.MEANS, "nu": Holds.SQUARES},
    "ScaleByRssState": {"sum_of_squares": Holds.SQUARES},
    "ScaleByRStdDevState": {"mu": Holds.MEANS, "nu": Holds.SQUARES},
    "ScaleByRStdDevWithCountState": {"mu": Holds.MEANS, "nu": Holds.SQUARES},
    "TraceState": {"trace": Holds.MEANS},
    # Settings
    "InjectHyperparamsState": {"hyperparams": Holds.SHARED},
    "InjectStatefulHyperparamsState": {"hyperparams": Holds.SHARED},
    # Weights, and averages that are read as they are
    "DoGState": {"init_params": Holds.EXACT},
    "DoWGState": {"init_params": Holds.EXACT},
    "EmaState": {"ema": Holds.EXACT},
    "MadgradState": {"x0": Holds.EXACT},
    "MechanicState": {"x0": Holds.EXACT},
    "MonitorState": {"measurements": Holds.EXACT},
    "ProdigyState": {"params0": Holds.EXACT},
    "ScaleByDistanceOverGradientsState": {"init_params": Holds.EXACT},
    "ScheduleFreeState": {"z": Holds.EXACT},
    "SnapshotState": {"measurement": Holds.EXACT},
    # Gradients that are used again
    "MultiStepsState": {"acc_grads": Holds.EXACT},
    "SAMState": {"cache": Holds.EXACT},
    "ScaleByBacktrackingLinesearchState": {"grad": Holds.EXACT},
    "ScaleByZoomLinesearchState": {"grad": Holds.EXACT},
    "ScaleByLBFGSState": dict.fromkeys(
        ("params", "updates", "diff_params_memory", "diff_updates_memory"), Holds.EXACT
    ),
}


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
        optax.contrib.MuonState: Traits(Does.KEEPS_GRADIENTS, steps=_COUNT, moments="muon"),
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
            Does.WINDOW | Does.GATES | Does.PERIODIC,
            steps=("gradient_step",),
            together=("mini_step",),
        ),
    }


def traits_of(state: object) -> Traits:
    """Returns what the table says of a state, with what its fields add to that."""
    known = _listed(type(state))
    if isinstance(state, optax.ScaleByAdamState | optax.ScaleByScheduleState):
        return _with_metrics(known, step=state.count)
    if isinstance(state, optax.MultiStepsState):
        return _of_multi_steps(known, state)
    if isinstance(state, optax.ApplyIfFiniteState):
        gate = Gate("inner_state", lambda _: jnp.asarray(state.last_finite))
        return dataclasses.replace(known, gate=gate)
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return _of_injection(known, state)

    # The rules in `optax.contrib` all count their steps so.
    has_count = isinstance(state, tuple) and "count" in getattr(state, "_fields", ())
    if known.does == Does.UNKNOWN and has_count and _is_from_optax(state):
        return dataclasses.replace(known, steps=_COUNT)
    return known


def holds(state: object, field: str) -> Holds:
    """Returns what a field of another library's state holds."""
    if not _is_from_optax(state):
        return Holds.UNKNOWN
    return _FIELDS.get(type(state).__name__, {}).get(field, Holds.UNKNOWN)


def _listed(state_type: type) -> Traits:
    for base in state_type.__mro__:
        if base in _table():
            return _table()[base]
    return Traits(Does.UNKNOWN)


def _is_from_optax(state: object) -> bool:
    return type(state).__module__.startswith("optax.")


def _of_multi_steps(known: Traits, state: optax.MultiStepsState) -> Traits:
    def opened(old: Tree) -> jax.Array:
        return jnp.not_equal(state.gradient_step, cast(optax.MultiStepsState, old).gradient_step)

    does = known.does
    checks_overflow = bool(jax.tree.leaves(state.skip_state))
    if not checks_overflow:
        does |= Does.KEEPS_GRADIENTS
    known = dataclasses.replace(known, does=does, gate=Gate("inner_opt_state", opened))
    return _with_metrics(known, step=state.gradient_step)


def _of_injection(known: Traits, state: optax.InjectStatefulHyperparamsState) -> Traits:
    if state.hyperparams_states:
        known = dataclasses.replace(known, does=known.does | Does.SCHEDULES_INNER)
    if "learning_rate" not in state.hyperparams:
        return known

    # A rate of ours shows the last step that was applied, which is the better answer.
    inside = jax.tree.leaves(state.inner_state, is_leaf=_is_our_rate)
    if any(map(_is_our_rate, inside)):
        return known
    return _with_metrics(known, learning_rate=state.hyperparams["learning_rate"])


def _with_metrics(known: Traits, **metrics: object) -> Traits:
    return dataclasses.replace(known, metrics=lambda: metrics)


def _is_our_rate(x: object) -> bool:
    return isinstance(x, LearningRateState)
