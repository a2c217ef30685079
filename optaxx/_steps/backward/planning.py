"""The order in which to run a step whose stacked gradients exist only one layer at a time.

A *pass* is one run of a scan. A backward scan needs a pass for each time that something whole must
be computed from it before it can go on. With a global clip that is two: one gives the norm, and the
next one steps. Without a clip, one pass does both.

Time is counted in stages. Each stage runs the whole equations that it can, and then its passes.
"""

import collections
import dataclasses
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from optaxx._gradients import interpreter
from optaxx._steps.backward import refusals
from optaxx._steps.backward.layered import Layered
from optaxx._steps.backward.program import Program, is_layer_map, operands_of, size_of, type_of


@dataclasses.dataclass
class Pass:
    """One run of a scan, and the layered values that it computes."""

    scan: JaxprEqn
    stacked: list[Var] = dataclasses.field(default_factory=list)  # These are needed whole.
    written: dict[Var, Var] = dataclasses.field(default_factory=dict)  # By what they replace.
    after: list[JaxprEqn] = dataclasses.field(default_factory=list)  # Readers of what it replaces.


class Plan(NamedTuple):
    layered: Layered
    order: list[JaxprEqn | Pass]


def plan(program: Program) -> Plan:
    layered = Layered(program)
    stages = _Stages(program, layered)
    passes = {scan: {stages.of[scan]: Pass(scan)} for scan in layered.scan_of.values()}

    written = collections.defaultdict(dict)
    for old, new in program.successors.items():
        fits = type_of(new).dtype == type_of(old).dtype
        if fits and isinstance(new, Var) and new in layered.scan_of:
            written[layered.scan_of[new]][old] = new
    in_place = {new for own in written.values() for new in own.values()}
    results = [x for x in program.jaxpr.outvars if isinstance(x, Var) and x not in in_place]

    for var in dict.fromkeys([*stages.needed_whole, *filter(layered.scan_of.get, results)]):
        scan = layered.scan_of[var]
        passes[scan].setdefault(stages.in_pass[var], Pass(scan)).stacked.append(var)

    readers = _readers(program, layered, {old for own in written.values() for old in own})
    for scan, own in written.items():
        others = [eqn for old in own for eqn in readers[old] if eqn is not scan]
        stage = max(
            *passes[scan],
            *(stages.in_pass[new] for new in own.values()),
            *(stages.of[eqn] + (eqn in passes) for eqn in others),
        )
        last = passes[scan].setdefault(stage, Pass(scan))
        last.written = own
        last.after = list(dict.fromkeys(others))

    timed = [(stage, 0, eqn) for eqn, stage in stages.of.items() if eqn not in passes]
    for scan, own in passes.items():
        if len(own) > 1 and interpreter.has_side_effects(scan):
            raise refusals.of_effects()
        timed += [(stage, 1, one_pass) for stage, one_pass in own.items()]
    return Plan(layered, [task for *_, task in sorted(timed, key=lambda x: x[:2])])


class _Stages:
    """The earliest stage of everything in a program.

    Attributes:
        of: The stage of each whole equation, and of each backward scan's first pass.
        in_pass: That of the first pass in which each layered value can be computed.
        needed_whole: The layered values that something outside their scan needs.
    """

    def __init__(self, program: Program, layered: Layered) -> None:
        self.of: dict[JaxprEqn, int] = {}
        self.in_pass: dict[Var, int] = {}
        self.needed_whole: list[Var] = []
        self._layered = layered
        self._known: dict[Var, int] = {}

        scans = set(layered.scan_of.values())
        last_effect = 0
        for eqn in program.jaxpr.eqns:
            if eqn not in scans and any(var in layered.scan_of for var in eqn.outvars):
                self._add_layered(eqn)
                continue
            stage = max(map(self._whole, operands_of(eqn)), default=0)
            if eqn.effects:  # They keep their order.
                stage = max(stage, last_effect)
                last_effect = stage + (eqn in scans)
            self.of[eqn] = stage
            for var in eqn.outvars:
                self._known[var] = stage + (eqn in scans)
                if var in layered.scan_of:
                    self.in_pass[var] = stage

    def _add_layered(self, eqn: JaxprEqn) -> None:
        """All that one equation gives to one scan is computed together."""
        scan_of = self._layered.scan_of
        stage_of = {scan_of[var]: self.of[scan_of[var]] for var in eqn.outvars}
        for var in eqn.outvars:
            scan = scan_of[var]
            for operand in self._layered.needs[var]:
                is_at_hand = scan_of.get(operand) is scan
                ready = self.in_pass[operand] if is_at_hand else self._whole(operand)
                stage_of[scan] = max(stage_of[scan], ready)
        for var in eqn.outvars:
            self.in_pass[var] = stage_of[scan_of[var]]

    def _whole(self, var: Var) -> int:
        """Returns the stage at which a value is known whole, and notes that it is needed so."""
        if var not in self.in_pass:
            return self._known.get(var, 0)
        self.needed_whole.append(var)
        return self.in_pass[var] + 1


def _readers(program: Program, layered: Layered, stacks: set[Var]) -> dict[Var, list[JaxprEqn]]:
    """Returns the equations that must be done with each stack before it is overwritten.

    A cast or a product of a stack is only another form of it, which XLA need not store. So it is
    the readers of those that count.
    """
    forms = {var: {var} for var in stacks}
    readers = collections.defaultdict(list)
    for eqn in program.jaxpr.eqns:
        is_a_scan = eqn.primitive.name == "scan" and not is_layer_map(eqn)
        if not is_a_scan and any(var in layered.scan_of for var in eqn.outvars):
            continue
        for stack in set().union(*(forms.get(var, ()) for var in operands_of(eqn))):
            large = [var for var in eqn.outvars if 2 * size_of(var) > size_of(stack)]
            if is_a_scan or not large:
                readers[stack].append(eqn)
                continue
            for var in large:
                forms.setdefault(var, set()).add(stack)
    return readers
