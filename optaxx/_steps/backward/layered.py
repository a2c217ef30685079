"""Finding the values that are to exist only one layer at a time.

The backward pass of a scan is another scan, which stacks the gradient of each round. All that is
computed from such a stack layer by layer can be computed inside that scan instead:

    gradient = scan(backward_round, weights)          # Layered: it is never stacked.
    squares = sum(gradient**2, axes=(1, 2))           # Layered, and small enough to stack.
    factor = 1 / sqrt(sum(squares))                   # Whole.
    update = map(rule, gradient * factor, state)      # Layered. This is the loop of `per_layer`.
    new_weights = weights + update                    # Layered, and written in place.
"""

from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var

from optaxx._backends import dataflow
from optaxx._dtypes import shape_of
from optaxx._gradients import interpreter
from optaxx._steps.backward import refusals
from optaxx._steps.backward.layerwise import stacked_operands
from optaxx._steps.backward.program import Program, is_layer_map, marked_leaf, operands_of, size_of

_SMALL = 16  # Entries in one layer, such as norms, counts and settings.


class Layered:
    """Which values of a program are layered, and in which scan.

    Attributes:
        scan_of: The backward scan in whose rounds each layered value is computed.
        needs: For each layered value, the operands that it depends on. A scan's own have none.
        from_rules: The layered values that are computed from a result of `per_layer`.
        derived: The stacks that any loop can compute for its layer, from the program's arguments.
        producer: The equation that gives each value.
    """

    def __init__(self, program: Program) -> None:
        self.scan_of: dict[Var, JaxprEqn] = {}
        self.needs: dict[Var, list[Var]] = {}
        self.from_rules: set[Var] = set()
        self.derived: set[Var] = set(program.inputs)
        self.producer = {var: eqn for eqn in program.jaxpr.eqns for var in eqn.outvars}
        self._program = program
        self._leaf_of = _on_the_way_to_a_rule(program)
        self._order = {eqn: place for place, eqn in enumerate(program.jaxpr.eqns)}

        backward_pass = program.backward_pass()
        for eqn in program.jaxpr.eqns:
            if is_layer_map(eqn):
                self._add_map(eqn)
                continue
            self._add(eqn)
            if eqn.primitive.name == "scan" and eqn in backward_pass:
                for var in filter(self._leaf_of.__contains__, interpreter.stacked_results(eqn)):
                    self.scan_of[var] = eqn
                    self.needs[var] = []

    def _add(self, eqn: JaxprEqn) -> None:
        stacks = stacked_operands(eqn)
        is_movable = stacks is not None and all(map(self._has_slices, stacks))
        scans = self._scans_of(operands_of(eqn))
        if not scans:
            if is_movable and not is_small(eqn.outvars[0]):
                self.derived.add(eqn.outvars[0])
            return

        sliced = stacks if stacks and is_movable else ()
        needs_whole = [x for x in operands_of(eqn) if x in self.scan_of and x not in sliced]
        if len(scans) > 1 or not all(map(is_small, needs_whole)):
            raise self._refusal(eqn)
        if not needs_whole:
            self.scan_of[eqn.outvars[0]] = scans[0]
            self.needs[eqn.outvars[0]] = operands_of(eqn)
            if not self.from_rules.isdisjoint(operands_of(eqn)):
                self.from_rules.add(eqn.outvars[0])

    def _add_map(self, eqn: JaxprEqn) -> None:
        """An encoder and a decoder of one depth are one stack to `per_layer`, but two scans."""
        for var in interpreter.scanned_operands(eqn):
            if not self._has_slices(var):
                raise self._refusal(self._first_whole(var))
        scans = self._scans_of(operands_of(eqn))
        if not scans:
            return

        body, _ = interpreter.opened(eqn.params["jaxpr"])
        own = [frozenset([x] if isinstance(x, Var) else []) for x in eqn.invars]
        all_needs = dataflow.follow(
            body, own, lambda _: frozenset(), lambda _, sets: frozenset().union(*sets)
        )
        # What needs no gradient goes with the last scan. By then no other reads the old weights.
        last = max(scans, key=self._order.__getitem__)
        for var, needs in zip(eqn.outvars, all_needs, strict=True):
            scan, *others = self._scans_of(needs) or [last]
            if others:
                raise refusals.of_two_scans([self._leaf_of[x] for x in needs if x in self.scan_of])
            self.scan_of[var] = scan
            self.needs[var] = list(needs)
            self.from_rules.add(var)

    def _scans_of(self, operands: Iterable[Var]) -> list[JaxprEqn]:
        """Returns the scans that these come from. If there are several, small ones do not count."""
        layered = [x for x in operands if x in self.scan_of]
        if len({self.scan_of[x] for x in layered}) > 1:
            layered = [x for x in layered if not is_small(x)]
        return list(dict.fromkeys(self.scan_of[x] for x in layered))

    def _has_slices(self, var: Var) -> bool:
        return var in self.scan_of or var in self.derived or is_small(var)

    def _first_whole(self, var: Var) -> JaxprEqn:
        """Returns the equation that is the reason why a stack would be computed as a whole."""
        eqn = self.producer[var]
        for operand in stacked_operands(eqn) or ():
            if not self._has_slices(operand) and eqn.primitive.name != "add_any":
                return self._first_whole(operand)
        return eqn

    def _refusal(self, eqn: JaxprEqn) -> ValueError:
        marks = [x for x in self._program.jaxpr.eqns if marked_leaf(x) is not None]
        if eqn in self._program.downstream_of([mark.outvars[0] for mark in marks]):
            return refusals.of_a_link(eqn)
        near = (*eqn.outvars, *operands_of(eqn))
        leaves = [self._leaf_of[var] for var in near if var in self._leaf_of]
        return refusals.of_the_model(min(leaves), eqn) if leaves else refusals.of_a_link(eqn)


def is_small(var: Var) -> bool:
    """Whether a stack may as well be held whole."""
    depth, *_ = shape_of(var.aval) or (1,)
    return size_of(var) <= _SMALL * depth


def _on_the_way_to_a_rule(program: Program) -> dict[Var, str]:
    """Returns the stacks that reach a `per_layer` layer by layer, with the path of their leaf."""
    wanted: set[Var] = set()
    leaf_of = {}
    for eqn in reversed(program.jaxpr.eqns):
        if is_layer_map(eqn):
            wanted.update(interpreter.scanned_operands(eqn))
        elif not wanted.isdisjoint(eqn.outvars):
            stacks = stacked_operands(eqn) or []
            wanted.update(stacks)
            leaf = leaf_of.get(eqn.outvars[0], marked_leaf(eqn))
            if leaf is not None:  # The path is empty if the parameters are one array.
                leaf_of |= dict.fromkeys([*stacks, eqn.outvars[0]], leaf)

    # From its mark onwards, a gradient keeps its name.
    for eqn in program.jaxpr.eqns:
        for var in stacked_operands(eqn) or ():
            if var in leaf_of:
                leaf_of.setdefault(eqn.outvars[0], leaf_of[var])
    return leaf_of
