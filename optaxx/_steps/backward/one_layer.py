"""Computing one layer of a stack, from that layer of the stacks that it is made of."""

import collections
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, values_of
from optaxx._groups.stack import layer_of
from optaxx._steps.backward import layerwise
from optaxx._steps.backward.layered import Layered
from optaxx._steps.backward.program import is_layer_map, type_of

Values: TypeAlias = dict[Var, jax.Array]


class OneLayer:
    """The values in one round of a scan. Each is computed when it is first asked for.

    `given` has those that the round already has.
    """

    def __init__(
        self, layered: Layered, scan: JaxprEqn, whole: Values, layer: jax.Array, given: Values
    ) -> None:
        self._layered = layered
        self._scan = scan
        self._whole = whole
        self._layer = layer
        self._known = dict(given)
        self._expected: dict[JaxprEqn, set[Var]] = collections.defaultdict(set)

    def expect(self, wanted: Iterable[Var]) -> None:
        """Says what will be asked for, so that a rule runs once, for only those results."""
        waiting = list(wanted)
        while waiting:
            var = waiting.pop()
            if (
                self._is_layered_here(var)
                and var not in self._expected[self._layered.producer[var]]
            ):
                self._expected[self._layered.producer[var]].add(var)
                waiting += self._layered.needs[var]

    def get(self, var: Var) -> jax.Array:
        if var in self._known:
            return self._known[var]
        eqn = self._layered.producer.get(var)
        if eqn is None or not (self._is_layered_here(var) or var in self._layered.derived):
            self._known[var] = layer_of(self._whole[var], self._layer)
        elif is_layer_map(eqn):
            self._run_rule(eqn)
        else:
            stacks = layerwise.stacked_operands(eqn) or []
            operands = []
            for operand in eqn.invars:
                if isinstance(operand, Var) and operand in stacks:
                    operands.append(self.get(operand)[None])
                else:
                    operands.append(self._read(operand))
            self._known[var] = layerwise.for_one_layer(eqn, operands, self._layer)[0]
        return self._known[var]

    def _run_rule(self, eqn: JaxprEqn) -> None:
        wanted = [var for var in eqn.outvars if var in self._expected[eqn]]
        needs = {operand for var in wanted for operand in self._layered.needs[var]}
        scanned = set(interpreter.scanned_operands(eqn))
        whole_body, consts = interpreter.opened(eqn.params["jaxpr"])
        is_wanted = [var in self._expected[eqn] for var in eqn.outvars]
        body, is_used = interpreter.pruned(whole_body, is_wanted)

        operands = []
        for var, inner, used in zip(eqn.invars, whole_body.invars, is_used, strict=True):
            if not used:
                continue
            if isinstance(var, Var) and var not in needs:  # Only another platform's form reads it.
                operands.append(jnp.zeros(type_of(inner).shape, type_of(inner).dtype))
            elif isinstance(var, Var) and var in scanned:
                operands.append(self.get(var))
            else:
                operands.append(self._read(var))

        nodes = [Node(x) for x in operands]
        results = values_of(interpreter.evaluate(body, consts, nodes, interpreter.plainly))
        self._known.update(zip(wanted, results, strict=True))

    def _is_layered_here(self, var: Var) -> bool:
        return self._layered.scan_of.get(var) is self._scan

    def _read(self, var: Var | Literal) -> jax.Array:
        return interpreter.read(self._whole, var)
