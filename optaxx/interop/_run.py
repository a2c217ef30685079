"""What belongs to a run besides its moments: the rate and the loss scale."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
import optax

from optaxx._arguments import check_schedule
from optaxx._state import search
from optaxx._state.classes import LossScaleState, PlateauState
from optaxx._types import T, Tree
from optaxx.interop import _schedulers, _settings
from optaxx.interop._arrays import placed_like
from optaxx.interop._matching import Match
from optaxx.interop._report import Report
from optaxx.interop._theirs import Group, Settings, Theirs, number, typed_as

Rates: TypeAlias = optax.ScalarOrSchedule | Sequence[optax.ScalarOrSchedule]


def with_rates(
    found: Match, opt_state: Tree, step: int, rates: Rates | None, report: Report
) -> Theirs:
    """Returns the template, with its groups and its scheduler set for the next step."""
    like = found.theirs
    plateaus = search.find(opt_state, PlateauState)
    scale = float(plateaus[0].state.scale) if plateaus else 1.0
    if rates is None:
        if like.scheduler or any(_may_be_stale(x, found, scale, step) for x in like.groups):
            report.say(
                "The learning rate of like may be out of date, and a state does not say what the "
                "next one is. Pass learning_rate=, with your rate or schedule."
            )
        return like
    if not like.groups and like.scheduler is None:
        raise ValueError("learning_rate needs a like that has groups or a scheduler.")

    next_rates = []
    for rate in _each(rates, like.groups):
        schedule = check_schedule("learning_rate", rate)
        next_rates.append(scale * float(schedule(jnp.int32(step))))
    groups = []
    for i, (names, settings) in enumerate(like.groups):
        next_rates[i] *= _settings.rate_divisor(settings, step)
        groups.append(Group(names, {**settings, "lr": typed_as(settings.get("lr"), next_rates[i])}))
    scheduler = like.scheduler and _schedulers.moved_to(step, next_rates, found)
    return dataclasses.replace(like, groups=groups, scheduler=scheduler)


def with_scaler(new: Theirs, opt_state: Tree, report: Report) -> Theirs:
    """Returns their `GradScaler`, with our loss scale. One that is disabled has an empty state."""
    if not new.scaler:
        return new
    for state, _ in search.find(opt_state, LossScaleState):
        own = {"scale": float(state.loss_scale), "_growth_tracker": int(state.good_steps)}
        # It grows only when the two are equal.
        last = int(number(new.scaler, "growth_interval")) - 1
        own["_growth_tracker"] = min(own["_growth_tracker"], last)
        return dataclasses.replace(new, scaler={**new.scaler, **own})
    report.say("opt_state has no dynamic loss scale to put into the scaler. Leave that out.")
    return new


def with_loss_scale(opt_state: T, scaler: Settings | None, report: Report) -> T:
    """Undoes `with_scaler`."""
    if not scaler:
        return opt_state
    if not search.find(opt_state, LossScaleState):
        report.say("opt_state has no dynamic loss scale to take the scaler. Leave that out.")
        return opt_state
    scale = np.asarray(number(scaler, "scale"))
    good = np.asarray(number(scaler, "_growth_tracker"))
    if not 2**-126 <= scale <= 2**126:  # In float32, with its reciprocal.
        raise ValueError(f"The scaler's scale is {scale}, with which no step can be taken.")
    if not 0 <= good < 2**31:
        raise ValueError(f"The scaler's _growth_tracker is {good}, which is no number of steps.")

    def fill(state: LossScaleState) -> LossScaleState:
        return state._replace(
            loss_scale=placed_like(scale, state.loss_scale),
            good_steps=placed_like(good, state.good_steps),
        )

    return search.rewrite(opt_state, LossScaleState, fill)


def _may_be_stale(group: Group, found: Match, scale: float, step: int) -> bool:
    """Whether a scheduler drives the group's rate, or our last step took another."""
    if "initial_lr" in group.settings:
        return True
    names = set(group.names)
    ours = [x.moments.rate for x in found.expected.values() if x.name in names]
    scale *= _settings.rate_divisor(group.settings, max(step - 1, 0))
    known = [scale * rate for rate in ours if rate is not None]
    return "lr" in group.settings and not np.allclose(known, number(group.settings, "lr"), 1e-6, 0)


def _each(rates: Rates, groups: Sequence[Group]) -> Sequence[optax.ScalarOrSchedule]:
    count = max(len(groups), 1)
    if isinstance(rates, Sequence):
        if len(rates) != count:
            raise ValueError(
                f"learning_rate has {len(rates)} entries, but like has {count} groups."
            )
        return rates
    firsts = {
        number(g.settings, "initial_lr" if "initial_lr" in g.settings else "lr") for g in groups
    }
    if len(firsts) > 1:
        raise ValueError("Their groups have different rates. Give learning_rate one for each.")
    return [rates] * count
