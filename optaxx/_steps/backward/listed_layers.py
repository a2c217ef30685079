"""A step on layers that are leaves of their own, as in a Python list.

XLA steps such a leaf, and frees its gradient, as soon as it can. But a global norm makes it keep
every gradient until the last is known. So the norm is taken from one backward pass, and the steps
from a second, which waits for it. The forward pass runs once.
"""

import functools
import operator
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from optaxx._backends import dataflow, scheduling
from optaxx._gradients import interpreter
from optaxx._steps.backward import refusals
from optaxx._steps.backward.layerwise import stacked_operands
from optaxx._steps.backward.program import Program, marked_leaf, operands_of, size_of
from optaxx._trees import paths
from optaxx._warnings import warn


def run(program: Program) -> list[jax.Array]:
    """Returns the program's results."""
    marks = [eqn for eqn in program.jaxpr.eqns if marked_leaf(eqn) is not None]
    _refuse_scans(program, marks)
    _warn_if_joined(program, marks)
    joint, late, decisions = _divided(program, marks)

    values = dict(program.inputs)
    for eqn in program.jaxpr.eqns:
        if not decisions or eqn not in late:
            interpreter.run_in(values, eqn)

    if decisions:
        seed = program.jaxpr.invars[0]
        never = scheduling.never_after([values[var] for var in decisions])
        values[seed] = scheduling.after(never, values[seed])
        again = program.backward_pass() - joint
        if any(map(interpreter.has_side_effects, again - late)):
            raise refusals.of_effects()
        for eqn in filter(again.__contains__, program.jaxpr.eqns):
            interpreter.run_in(values, eqn)
    return [interpreter.read(values, var) for var in program.jaxpr.outvars]


class _Division(NamedTuple):
    joint: set[JaxprEqn]  # These combine a few numbers of several leaves, as a norm does.
    late: set[JaxprEqn]  # These compute arrays from several leaves, and all that follows.
    decisions: list[Var]  # What the late equations take from the joint ones.


def _divided(program: Program, marks: list[JaxprEqn]) -> _Division:
    bit_of = {mark: 1 << place for place, mark in enumerate(marks)}
    leaves_of: dict[Var, int] = {}  # A bit for each gradient that a value is computed from.
    producer = {}
    division = _Division(set(), set(), [])
    for eqn in program.jaxpr.eqns:
        operands = [var for var in operands_of(eqn) if var in leaves_of]
        leaves = functools.reduce(operator.or_, map(leaves_of.get, operands), bit_of.get(eqn, 0))
        if not leaves:
            continue
        leaves_of |= dict.fromkeys(eqn.outvars, leaves)
        producer |= dict.fromkeys(eqn.outvars, eqn)
        if leaves.bit_count() == 1:
            continue
        follows_a_late_one = any(producer[var] in division.late for var in operands)
        if follows_a_late_one or _gives_arrays(eqn, marks):
            division.late.add(eqn)
            division.decisions.extend(x for x in operands if producer[x] in division.joint)
        else:
            division.joint.add(eqn)
    return division._replace(decisions=list(dict.fromkeys(division.decisions)))


def _gives_arrays(eqn: JaxprEqn, marks: list[JaxprEqn]) -> bool:
    """Whether an equation gives more than one number for each leaf."""
    return any(size_of(var) > len(marks) for var in eqn.outvars)


def _refuse_scans(program: Program, marks: list[JaxprEqn]) -> None:
    from_scans = set()
    for eqn in program.jaxpr.eqns:
        if eqn.primitive.name == "scan" or not from_scans.isdisjoint(stacked_operands(eqn) or ()):
            from_scans.update(eqn.outvars)
    held = [mark for mark in marks if mark.outvars[0] in from_scans]
    if _are_most(held, marks):
        raise ValueError(
            f"The gradient of {paths.preview(map(marked_leaf, held))} comes whole out of a scan, "
            "so step_in_backward would save nothing. If those are stacked layers, put the rule "
            f"in per_layer. Otherwise use train_step. {refusals.MICROBATCHES}"
        )


def _warn_if_joined(program: Program, marks: list[JaxprEqn]) -> None:
    joined: set[JaxprEqn] = set()

    def gradients_in(eqn: JaxprEqn, operands: list[frozenset[JaxprEqn]]) -> frozenset[JaxprEqn]:
        if marked_leaf(eqn) is not None:
            return frozenset([eqn])
        found = frozenset().union(*operands)
        if len(set(map(marked_leaf, found))) > 1:
            joined.update(found)
        return found if _gives_arrays(eqn, marks) else frozenset()

    nothing = [frozenset[JaxprEqn]()] * len(program.jaxpr.invars)
    dataflow.follow(program.jaxpr, nothing, lambda _: frozenset(), gradients_in)
    if _are_most([*joined], marks):
        warn(
            "The chain works on several leaves' gradients at once, as optax.flatten does, and Muon "
            "on a mesh. So step_in_backward must hold them, and saves little memory. Stack the "
            "layers for a scan, and use per_layer."
        )


def _are_most(some: list[JaxprEqn], marks: list[JaxprEqn]) -> bool:
    def size(marks: list[JaxprEqn]) -> int:
        return sum(size_of(mark.outvars[0]) for mark in marks)

    return 2 * size(some) > size(marks)
