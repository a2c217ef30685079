"""Our state, for another framework."""

import dataclasses
from collections.abc import Mapping
from typing import cast

import numpy as np

from optaxx._dtypes import wide_dtype
from optaxx._types import Tree
from optaxx.interop import _matching, _moments, _native, _paddle, _run, _settings, _steps, _torch
from optaxx.interop._arrays import require_fit, tensor_shape, to_numpy
from optaxx.interop._conventions import MOMENTS
from optaxx.interop._matching import Match, Options
from optaxx.interop._report import Report
from optaxx.interop._theirs import Saved, Settings


def export(
    opt_state: Tree,
    params: Tree,
    convention: str,
    options: Options,
    like: Saved | None,
    rates: _run.Rates | None,
    report: Report,
) -> Saved:
    """Returns our moments and our step as another framework saves them."""
    _moments.require_settled(opt_state)
    found = _matching.match(like or {}, opt_state, params, convention, options, strict=True)
    template = found.theirs
    weights = options.weights or {}
    _require_shapes(found, weights)

    _settings.compare(found, report, importing=False)
    left_out = _moments.other_state(opt_state, scaler=bool(template.scaler), everything=True)
    left_out += [f"{key!r} of like" for key in template.arrays if key not in found.expected]
    if left_out:
        listed = ", ".join(left_out)
        report.say(f"This export to {convention} leaves out {listed}.", may_be_accepted=True)

    step = _native.steps_taken(_native.arrays_of(opt_state))
    new = _run.with_rates(found, opt_state, step, rates, report)
    new = dataclasses.replace(new, arrays=_arrays(found, step))
    new = _run.with_scaler(new, opt_state, report)
    if convention == "torch" and like:
        return _torch.write(new, like, options.names, weights)
    if convention == "paddle":
        return _paddle.write(new, cast(Settings, like or {}))
    return new.arrays


def _require_shapes(found: Match, weights: Settings) -> None:
    """Checks our moments against their weights, and against any state that the template has."""
    problems = []
    for key, expected in found.expected.items():
        pairs = (
            (found.layout.shapes[expected.name], weights.get(expected.name)),
            (found.shape(expected), found.theirs.arrays.get(key)),
        )
        for ours, theirs in pairs if expected.slot in MOMENTS else ():
            if theirs is not None and tensor_shape(theirs) != ours:
                problems.append(_matching.misshapen(f"{key} is float", ours, tensor_shape(theirs)))
    require_fit([], [], dict.fromkeys(problems))


def _arrays(found: Match, step: int) -> Mapping[str, np.ndarray]:
    """Returns what each of their keys holds."""
    by_slot = {}
    for slot in MOMENTS:
        ours = {}
        for path, moments in found.ours.items():
            if slot in moments.arrays:
                ours[path] = np.asarray(moments.arrays[slot], wide_dtype(moments.arrays[slot]))
        by_slot[slot] = found.to_theirs(ours)

    # A state of release 0.2 may hold these negated, until its next step.
    by_slot["nu"] = {name: abs(array) for name, array in by_slot["nu"].items()}

    arrays = {}
    for key, (name, slot, moments) in found.expected.items():
        if slot in MOMENTS:
            arrays[key] = to_numpy(by_slot[slot][name])
        else:
            count = step if moments.count is None else int(moments.count)
            shape = found.layout.shapes[name]
            dtype = wide_dtype(moments.first)
            arrays[key] = _steps.encode(slot, count, moments.betas, shape, dtype)
    return arrays
