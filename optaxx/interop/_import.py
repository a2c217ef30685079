"""Our state, filled from another framework's."""

import collections

import jax.numpy as jnp
import numpy as np

from optaxx._arguments import check_integer
from optaxx._dtypes import wide_dtype
from optaxx._types import T, Tree
from optaxx.interop import _matching, _moments, _run, _schedulers, _settings, _steps
from optaxx.interop._arrays import named_array, require_fit
from optaxx.interop._conventions import MOMENTS
from optaxx.interop._layouts import Arrays
from optaxx.interop._matching import Match, Options
from optaxx.interop._report import Report, can_resize
from optaxx.interop._theirs import Saved


def restore(
    saved: Saved,
    opt_state: T,
    params: Tree,
    convention: str,
    options: Options,
    step: int | None,
    report: Report,
) -> T:
    """Returns `opt_state` with another framework's moments, step and loss scale."""
    found = _matching.match(saved, opt_state, params, convention, options, strict=report.strict)
    theirs = found.theirs
    # PyTorch lists a parameter that never had a gradient, but keeps no state for it.
    unused = {name for group in theirs.groups for name in group.names}
    unused -= {str(key).rpartition(".")[0] for key in theirs.arrays}
    arrays = _usable_moments(found, unused, report)

    _settings.compare(found, report, importing=True)
    left = _moments.other_state(opt_state, scaler=True, everything=False)
    if left:
        report.say(f"This import cannot fill {', '.join(left)}.", may_be_accepted=True)

    if step is None:
        step = _step(found, report)
    else:
        step = int(check_integer("step", step, at_least=0))
        _compare_powers(found, step, report)
    opt_state = _moments.replace(opt_state, _moments_of(found, arrays, unused, step, report))
    opt_state = _run.with_loss_scale(opt_state, theirs.scaler, report)
    if step is None:
        report.say("saved has no step count, so a schedule would start again. Pass step=.")
        return opt_state

    # Paddle's scheduler comes with its optimizer unasked, so it is not read.
    schedule_step = step
    if theirs.scheduler is not None and convention == "torch":
        mend = (
            "Leave the scheduler out, and give ours a schedule that counts the optimizer's steps."
        )
        schedule_step = _schedulers.position(theirs, step, mend)
    return _moments.set_step(opt_state, step, schedule_step)


def _usable_moments(found: Match, unused: set[str], report: Report) -> Arrays:
    """Returns the moments of each parameter whose moments are all there, as floats that fit."""
    saved = found.theirs.arrays
    missing = []
    misshapen = []
    by_name = collections.defaultdict(dict)
    for key, expected in found.expected.items():
        if expected.slot not in MOMENTS or expected.name in unused:
            continue
        by_name[expected.name][key] = None
        if key not in saved:
            missing.append(key)
            continue
        array = named_array(key, saved[key])
        shape = found.shape(expected)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        if array.shape != shape or not is_float:
            misshapen.append(_matching.misshapen(f"{key} is {array.dtype}", array.shape, shape))
        if is_float and can_resize(array.shape, shape):
            by_name[expected.name][key] = array

    usable = {}
    for own in by_name.values():
        shapes = {getattr(array, "shape", None) for array in own.values()}
        if len(shapes) == 1 and None not in shapes:
            usable |= own

    surplus = [key for key in saved if key not in found.expected]
    if not usable:
        require_fit(missing, surplus, misshapen, "No parameter fits. Check names= and the rule.")
        raise ValueError("Their optimizer's state is empty. Was it saved from a new optimizer?")
    if report.strict:
        require_fit(missing, surplus, misshapen, "To take only what fits, pass strict=False.")
    for key in surplus:
        report.changed("dropped", key)
    return usable


def _moments_of(
    found: Match, arrays: Arrays, unused: set[str], step: int | None, report: Report
) -> dict[str, Arrays]:
    """Returns our new moments, by path and slot."""
    new = collections.defaultdict(dict)
    typical_nu = _moments.typical(
        x for key, x in arrays.items() if found.expected[key].slot == "nu"
    )
    for slot in MOMENTS:
        fresh = {}
        for path, moments in found.ours.items():
            if slot in moments.arrays:
                fresh[path] = np.array(moments.arrays[slot], wide_dtype(moments.first))
                if _moments.needs_a_typical_start(moments.rule, slot, step or 0):
                    fresh[path].fill(typical_nu)

        # A saved array may fit only in part. So it is laid over a fresh one, in their layout.
        theirs = found.to_theirs({k: x for k, x in fresh.items() if k in found.layout.sources})
        for key, expected in found.expected.items():
            name = expected.name
            if expected.slot != slot:
                continue
            if name not in unused:
                saved = arrays[key].astype(theirs[name].dtype) if key in arrays else None
                theirs[name] = report.fit(key, saved, theirs[name])
            elif _moments.needs_a_typical_start(expected.moments.rule, slot, step or 0):
                report.say(
                    f"{name!r} never had a gradient. Unless train_only freezes it, it starts from "
                    "a typical second moment.",
                    may_be_accepted=True,
                )

        filled = found.to_ours(theirs)
        for path, blank in fresh.items():
            new[path][slot] = filled[path] if path in filled else report.fit(path, None, blank)
    return new


def _step(found: Match, report: Report) -> int | None:
    """Returns the step that their counts or powers show, or `None` if they have none."""
    counts = _matching.saved_counts(found)
    if not counts:
        return None
    key_of = {count: key for key, count in counts.items() if count is not None}
    if not key_of:
        raise ValueError("The saved powers have underflowed, so the step is lost. Pass step=.")

    def disagrees(key: str) -> bool:
        # Adagrad's sums mean the same at any count, and PyTorch counts for idle parameters too.
        is_adagrad = "sum_of_squares" in found.expected[key].moments.arrays
        return counts[key] not in (None, max(key_of)) and not is_adagrad

    if any(map(disagrees, counts)):
        listed = ", ".join(f"{count} in {key!r}" for count, key in key_of.items())
        report.say(f"The saved steps disagree: {listed}. We keep one, the highest or your step=.")
    return max(key_of)


def _compare_powers(found: Match, step: int, report: Report) -> None:
    """Paddle saves no betas, but its powers show them once the step is known."""
    agrees = collections.defaultdict(bool)  # Some parameters may have taken fewer steps.
    for key, (_, slot, moments) in found.expected.items():
        if slot in _steps.POWERS and key in found.theirs.arrays and moments.betas:
            power = named_array(key, found.theirs.arrays[key])
            due = _steps.encode(slot, step, moments.betas, (), np.dtype("float64"))
            agrees[slot] |= np.allclose(power, due, rtol=0.01, atol=1e-30)
    if not all(agrees.values()):
        report.say(f"Their powers are not our betas' at step {step}. Check step=, b1= and b2=.")
