"""What looks wrong in one update, in plain sentences.

A healthy run must get none, so each check leaves a wide margin. Momentum, for one, often takes a
healthy step a little uphill. So a step counts as uphill only if no link has turned its sign.
"""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax

from optaxx._dtypes import is_float, shape_of
from optaxx._monitoring.explanation import measuring
from optaxx._monitoring.explanation.measuring import Entries
from optaxx._monitoring.explanation.watching import Link
from optaxx._precision.storage import precise_weights
from optaxx._state import classes, search
from optaxx._state.traits import Does
from optaxx._trees import paths
from optaxx._trees.leaves import as_dict
from optaxx._types import Tree

_HARD_CLIP = 0.02  # The share of the gradient's size that a clip leaves.
_LARGE_STEP = 0.5  # Beside the size of all the weights.
_SMALL_VECTOR = 0.2  # Its entries beside those of a typical matrix.
_SMALL_MATRIX = 0.02
_FEW_DIGITS = 2.0**-21  # A float16 of this size has three bits left.
_LOST_STEP = 0.5  # The share of a step that rounding leaves.
_RULES = ("adam", "radam", "adamax", "rms", "rss", "belief", "lion", "yogi", "amsgrad", "sign")


class LeafFigures(NamedTuple):
    """One leaf in the update. Sizes are norms, and the gradient still has the loss scale."""

    weight: jax.Array
    weight_size: float
    gradient_size: float
    step_size: float
    entries: Entries
    kept_share: float  # Of the step, once the weight is rounded.

    @property
    def typical_weight(self) -> float:
        return self.weight_size / math.sqrt(max(self.weight.size, 1))


class Update(NamedTuple):
    """All that was seen."""

    links: list[Link]  # Those with no link inside, in the order of their calls.
    leaves: dict[str, LeafFigures]  # Those that some such link was given, and did not freeze.
    slopes: dict[str, float]  # Of the final update.
    new_state: Tree


def sentences(update: Update) -> list[str]:
    # After either of these, the other figures mean nothing.
    if found := [*_not_finite(update)] or [*_spike(update)]:
        return found
    checks = _order, _clips, _trust_ratios, _large_step, _zero_rate, _gradients, _rounding
    return [sentence for check in checks for sentence in check(update)]


def _not_finite(update: Update) -> Iterator[str]:
    bad_weights = [k for k, x in update.leaves.items() if math.isnan(x.weight_size)]
    bad = [path for path, leaf in update.leaves.items() if leaf.entries.not_finite]
    cause = f"the gradient of {paths.preview(bad)} is not finite" if bad else "its norm overflows"
    guards = search.find(update.new_state, classes.SkipState)
    scales = search.find(update.new_state, classes.LossScaleState)

    if bad_weights:
        yield f"The weights {paths.preview(bad_weights)} are NaN already. Look at an earlier step."
    elif any(scale.state.stuck_steps for scale in scales):
        yield f"The step is skipped: {cause}, even at the lowest loss scale. The run has diverged."
    elif any(guard.state.skipped for guard in guards):
        usual = " A few such skips are usual, while the loss scale finds its level."
        yield f"The step is skipped: {cause}.{usual if scales else ''}"
    elif bad and not all(math.isfinite(leaf.step_size) for leaf in update.leaves.values()):
        yield f"The update would ruin the weights: {cause}. Wrap the chain in skip_nonfinite."
    elif bad:
        yield f"The chain hides it, but {cause}."
    else:
        for link in update.links:
            if spoilt := [k for k, x in link.flows.items() if not math.isfinite(x.square_out)]:
                yield (
                    f"{link.name} gets a finite gradient for {paths.preview(spoilt)}, but its "
                    "result is not finite. Check its state, and that its eps is not too small."
                )
                return


def _spike(update: Update) -> Iterator[str]:
    for state, _ in search.find(update.new_state, classes.SpikeState):
        if state.skipped:
            largest = max(update.leaves, key=lambda path: update.leaves[path].gradient_size)
            yield f"skip_spikes skips the step. The largest gradient is that of {largest!r}."


def _order(update: Update) -> Iterator[str]:
    turns: dict[str, list[str]] = {path: [] for path in update.leaves}
    for link in update.links:
        turned = [path for path in link.flows if len(turns.get(path, ())) == 1]
        name = link.name.removeprefix("optax.")
        if turned and name == "add_decayed_weights" and link.total().factor != 1:
            yield f"{link.name} comes after the learning rate, so it grows the weights."
        if turned and name.removeprefix("scale_by_") in (*_RULES, "trust_ratio"):
            yield f"{link.name} comes after the learning rate, and cancels it."
        if _turns_the_sign(link):
            for path in link.flows.keys() & turns.keys():
                turns[path].append(link.name)

    for count, cause in (0, "No link turns its sign"), (2, "Two links turn its sign"):
        own = [path for path, names in turns.items() if len(names) == count]
        if sum(update.slopes.get(path, 0) for path in own) > 0:
            which = "" if len(own) == len(turns) else f" of {paths.preview(own)}"
            advice = f"They are {' and '.join(turns[own[0]])}"
            advice = advice if count else "End the chain with a learning rate"
            yield f"The update{which} goes uphill. {cause}. {advice}."


def _turns_the_sign(link: Link) -> bool:
    cosine = link.total().cosine
    if isinstance(link.state, classes.LearningRateState):  # It may round, and so turn a little.
        return not cosine > 0
    if search.find(link.state, classes.LearningRateState):  # It is a whole optimizer.
        return True
    if search.traits_of(link.state).does & Does.KEEPS_GRADIENTS:
        return False
    # Decay or noise can turn a small gradient too. A link with moments may be a whole optimizer.
    has_moments = any(is_float(x) and shape_of(x) for x in jax.tree.leaves(link.state))
    return cosine < (0 if has_moments else -0.999)


def _clips(update: Update) -> Iterator[str]:
    for link in update.links:
        factor = link.total().factor
        if "clip" in link.name and 0 < factor < _HARD_CLIP:
            yield (
                f"{link.name} makes what it gets {1 / factor:,.0f} times smaller. If it does so on "
                "every step, it hides the gradient's size. Raise its limit, or find out why the "
                "gradient is so large."
            )


def _trust_ratios(update: Update) -> Iterator[str]:
    matrices = [x.typical_weight for x in update.leaves.values() if x.weight.ndim > 1]
    typical = statistics.median_low([x for x in matrices if x] or [0])
    held = []
    for link in update.links:
        if not link.name.endswith("scale_by_trust_ratio"):
            continue
        adapted = link.flows
        if isinstance(link.state, classes.TrustRatioState):
            adapted = as_dict(link.state.trust_ratios)
        for path in filter(update.leaves.get, adapted):
            leaf = update.leaves[path]
            limit = _SMALL_MATRIX if leaf.weight.ndim > 1 else _SMALL_VECTOR
            if leaf.typical_weight < limit * typical:
                held.append(path)
    if held:
        yield (
            f"The trust ratio holds {paths.preview(held)} nearly still. It sizes a step by the "
            "weights, and these are near zero. Leave them out of its mask=, or lamb's adapt_mask=."
        )


def _large_step(update: Update) -> Iterator[str]:
    step = math.hypot(*(leaf.step_size for leaf in update.leaves.values()))
    share = measuring.ratio(step, math.hypot(*(x.weight_size for x in update.leaves.values())))
    if share > _LARGE_STEP:
        yield f"The step is {share:.2g} times as large as the weights. Lower the learning rate."


def _zero_rate(update: Update) -> Iterator[str]:
    for link in update.links:
        state = link.state
        if not isinstance(state, classes.LearningRateState | optax.ScaleByScheduleState):
            continue
        # A step in half precision may be rounded to zero by chance, and a warm-up starts from zero.
        is_rounded = any(leaf.weight.dtype.itemsize < 4 for leaf in update.leaves.values())
        is_chance = is_rounded and float(getattr(state, "last_rate", 0)) != 0
        if link.total().factor == 0 and not is_chance and jax.tree.leaves(state.count)[0] > 0:
            yield f"The rate of {paths.preview(link.flows)} is zero. Has its schedule ended?"


def _gradients(update: Update) -> Iterator[str]:
    coarse = []
    dead = []
    for path, (_, _, size, _, entries, _) in update.leaves.items():
        nonzero = entries.total - entries.zero
        if entries.total and not nonzero:
            dead.append(path)
        elif nonzero and not entries.finer_than_float16 and size / nonzero**0.5 < _FEW_DIGITS:
            coarse.append(path)
    if coarse:
        yield (
            f"The gradient of {paths.preview(coarse)} underflows in float16. Wrap the chain in "
            "dynamic_loss_scale, or raise its max_scale."
        )
    # A weight that starts at zero, as in a low-rank adapter, at first hides those before it.
    hides = any(leaf.weight.ndim > 1 and not leaf.weight_size for leaf in update.leaves.values())
    if dead and not hides:
        yield (
            f"The gradient of {paths.preview(dead)} is all zeros. The loss may not depend on it, "
            "or in float16 it may have underflowed."
        )


def _rounding(update: Update) -> Iterator[str]:
    looked_after = precise_weights.keepers(update.new_state)
    lost = [
        k for k, x in update.leaves.items() if x.kept_share < _LOST_STEP and k not in looked_after
    ]
    if lost:
        yield (
            f"Most of the step of {paths.preview(lost)} is lost when its half-precision weights "
            "are rounded. Wrap the chain in stochastic_rounding or master_weights."
        )
