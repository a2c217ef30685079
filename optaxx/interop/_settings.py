"""The settings of a PyTorch optimizer that change what its state means.

The rest, such as `eps`, `weight_decay`, `nesterov`, `fused` and `capturable`, change only what is
done with the state.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from optaxx.interop._matching import Match
from optaxx.interop._moments import Moments
from optaxx.interop._report import Report
from optaxx.interop._theirs import Settings, number

# Where our state does not show its setting, and the user has not said, only the usual one passes.
_USUAL = {"betas": [0.9, 0.999], "momentum": [0.9]}
_NOT_MOVED = {
    "maximize": "Its moments are those of the negated gradient, so our loss must be negated.",
    "amsgrad": "We keep no max_exp_avg_sq.",
    "dampening": "That scales the momentum, so ours must be equal.",
    "max_momentum": "That is from a scheduler with cycle_momentum=True, whose cycle is not moved.",
}


def compare(found: Match, report: Report, *, importing: bool) -> None:
    """Reports each setting under which the moved state would not go on as it was going."""
    ours = {entry.name: entry.moments for entry in found.expected.values()}
    reasons = dict(_NOT_MOVED)
    if importing:
        reasons["lr_decay"] = "Our schedule must divide the rate by 1 + lr_decay*step, as it does."
    for group in found.theirs.groups:
        for moments in filter(None, map(ours.get, group.names)):
            _compare_decays(group.settings, moments, report)
        for key, reason in reasons.items():
            if value := group.settings.get(key):
                report.say(f"Their optimizer has {key}={value}. {reason}", may_be_accepted=True)


def rate_divisor(settings: Settings, step: int) -> float:
    """Returns what Adagrad divides its group's rate by, after this many steps."""
    return 1 + step * number(settings, "lr_decay", 0)


def _compare_decays(theirs: Settings, ours: Moments, report: Report) -> None:
    def compare(key: str, their_values: Sequence[float], own: Sequence[float] | None) -> None:
        if np.allclose(their_values, own or _USUAL[key], rtol=0, atol=1e-7):
            return
        if own is None:
            mend = f"our state does not show ours. Pass {key}=, with ours, to have it checked"
        else:
            arguments = {"betas": "b1= and b2=", "momentum": "momentum=, or Muon's beta="}[key]
            mend = f"ours has {_shown(own)}. Build the two alike: ours takes {arguments}"
        report.say(f"Their optimizer has {key}={_shown(their_values)}, but {mend}.")

    if "betas" in theirs and "nu" in ours.arrays:
        compare("betas", [float(x) for x in cast(Sequence[float], theirs["betas"])], ours.betas)
    if "momentum" in theirs and ours.rule in ("momentum", "muon"):
        own = None if ours.momentum is None else [ours.momentum]
        compare("momentum", [number(theirs, "momentum")], own)
        if ("ns_steps" in theirs) != (ours.rule == "muon"):
            report.say("Only one side is Muon, whose momentum is a mean where SGD's is a sum.")


def _shown(values: Sequence[float]) -> str:
    text = ", ".join(f"{x:.7g}" for x in values)
    return text if len(values) == 1 else f"({text})"
