"""Our state, filled from another framework's."""

import collections

import jax.numpy as jnp
import numpy as np

from optaxx._arguments import check_integer
from optaxx._dtypes import wide_dtype
from optaxx._types import T, Tree
from optaxx.interop import _matching, _moments, _run, _settings, _steps
from optaxx.interop._arrays import named_array, require_fit
from optaxx.interop._conventions import MOMENTS
from optaxx.interop._layouts import Arrays
from optaxx.interop._matching import Match, Options
from optaxx.interop._report import Report
from optaxx.interop._theirs import Saved, Theirs


def restore(
    saved: Saved,
    opt_state: T,
    params: Tree,
    convention: str,
    options: Options,
    step: int | None,
    report: Report,
    *,
    strict: bool,
) -> T:
    """Returns `opt_state` with another framework's moments, step and loss scale."""
    found = _matching.match(saved, opt_state, params, convention, options, strict=strict)
    theirs = found.theirs
    arrays = {}
    for key in found.expected:
        if key in theirs.arrays:
            arrays[key] = _widened(named_array(key, theirs.arrays[key]))
    unused = _never_stepped(theirs)
    surplus = [key for key in theirs.arrays if key not in found.expected]
    if strict:
        _require_all(found, arrays, unused, surplus, counts=step is None)
    for key in surplus:
        report.changed("dropped", key)
    _settings.compare(found, report, importing=True)
    left = _moments.other_state(opt_state, scaler=True, everything=False)
    if left:
        report.say(f"This import from {convention} cannot fill {', '.join(left)}.")

    if step is None:
        step = _step(found, arrays, report, strict=strict)
    else:
        step = int(check_integer("step", step, at_least=0))
        _compare_powers(found, arrays, step, report)
    step, schedule_step = _run.steps_of(theirs, step, report, own_scheduler=convention == "torch")
    if step and unused and not arrays:
        report.say(
            f"The run is at step {step}, but its optimizer's state is empty, so all the moments "
            "start afresh. Was it saved from a new optimizer?"
        )
    arrays = _without_odd_moments(found, arrays)
    opt_state = _moments.replace(opt_state, _moments_of(found, arrays, unused, step, report))
    if step is not None and schedule_step is not None:
        opt_state = _moments.set_step(opt_state, step, schedule_step)
    return _run.with_loss_scale(opt_state, theirs.scaler, report)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype in (jnp.bfloat16, np.float16) else x


def _never_stepped(theirs: Theirs) -> set[str]:
    """PyTorch lists a parameter that never had a gradient, but keeps no state for it."""
    listed = set()
    for group in theirs.groups:
        listed.update(group.names)
    if not listed:
        return set()
    return listed - {key.rpartition(".")[0] for key in theirs.arrays}


def _require_all(
    found: Match, arrays: Arrays, unused: set[str], surplus: list[str], *, counts: bool
) -> None:
    """Raises unless they have saved exactly what is expected. The `counts` may be left out."""
    missing = []
    misshapen = []
    for key, expected in found.expected.items():
        is_moment = expected.slot in MOMENTS
        if key not in arrays:
            if (is_moment or counts) and expected.name not in unused:
                missing.append(key)
            continue
        array = arrays[key]
        shape = found.shape(expected)
        if is_moment and (array.shape != shape or array.dtype.kind != "f"):
            misshapen.append(_matching.misshapen(f"{key} is {array.dtype}", array.shape, shape))
    require_fit(missing, surplus, misshapen, hint="To take only what fits, pass strict=False.")


def _without_odd_moments(found: Match, arrays: Arrays) -> Arrays:
    """Drops a parameter's moments unless they are all there, as floats of one shape."""
    keys = collections.defaultdict(list)
    shapes = collections.defaultdict(set)
    for key, expected in found.expected.items():
        if expected.slot in MOMENTS:
            is_usable = key in arrays and arrays[key].dtype.kind == "f"
            keys[expected.name].append(key)
            shapes[expected.name].add(arrays[key].shape if is_usable else None)

    kept = dict(arrays)
    for name, own_keys in keys.items():
        if len(shapes[name]) > 1:
            for key in own_keys:
                kept.pop(key, None)
    return kept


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
            if expected.slot != slot or expected.name in unused:
                continue
            blank = theirs[expected.name]
            saved = arrays.get(key)
            if saved is not None and saved.dtype.kind == "f":
                saved = saved.astype(blank.dtype)
            theirs[expected.name] = report.fit(key, saved, blank)

        filled = found.to_ours(theirs)
        for path, blank in fresh.items():
            new[path][slot] = filled[path] if path in filled else report.fit(path, None, blank)
    return new


def _step(found: Match, arrays: Arrays, report: Report, *, strict: bool) -> int | None:
    """Returns the step that their counts or powers show, or `None` if they have none."""
    counts = {}
    for key, expected in found.expected.items():
        if expected.slot not in MOMENTS and key in arrays:
            counts[key] = _steps.decode(expected.slot, key, arrays[key], expected.moments.betas)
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
        if strict:
            raise ValueError(f"The saved steps disagree: {listed}. We keep one count; pass step=.")
        report.say(f"The saved steps disagree: {listed}. We keep one count, the highest.")
    return max(key_of)


def _compare_powers(found: Match, arrays: Arrays, step: int, report: Report) -> None:
    """Paddle saves no betas, but its powers show them once the step is known."""
    for key, x in arrays.items():
        _, slot, moments = found.expected[key]
        other = _steps.other_beta(slot, x, step, moments.betas)
        if other:
            report.say(
                f"At step {step}, their powers mean a beta of {other[0]:.5g}, but ours is "
                f"{other[1]:.5g}. Check the step and the optimizer's settings."
            )
