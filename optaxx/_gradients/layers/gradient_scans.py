"""Finding the scan that gives each stacked gradient, and the way to it for one layer.

The backward pass of a scan is another scan, which stacks the gradient of each round. If a stack was
cast before its scan, its gradient is cast back after that one:

    wide = convert(weights)                           # `Way`: from the weights to the scan.
    ...
    wide_gradient = scan(backward_round, wide)        # `Source`: this scan, and this result.
    gradient = convert(wide_gradient)                 # `Way`: from the scan to the gradient.

Such operations treat every layer alike, so they can be moved into the loop.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import KEEPS_VALUES, Node

_ENTRY_BY_ENTRY = {*KEEPS_VALUES, "convert_element_type", "neg", "reduce_precision"}
_CAUSES = {
    "add_any": "it is used outside its scan too, or in more than one scan",
    "cond": "its scan is inside lax.cond",
    "shard_map": "its scan is inside shard_map",
    "while": "it is used in a while loop",
    "transpose": "its scan runs along another axis than the first",
    "pad": "it is sliced or indexed, and not scanned over as a whole",
}


class _Operation(NamedTuple):
    eqn: JaxprEqn
    place: int  # Of the stack among the operands.
    constants: Sequence[object]  # The other operands.


class Way(NamedTuple):
    """Operations that take one stack to another, and treat each layer by itself."""

    operations: tuple[_Operation, ...]

    def for_one_layer(self, x: jax.Array) -> jax.Array:
        x = x[None]
        for eqn, place, constants in self.operations:
            params = dict(eqn.params)
            if eqn.primitive.name == "reshape":
                params["new_sizes"] = (1, *params["new_sizes"][1:])
            x = eqn.primitive.bind(*constants[:place], x, *constants[place:], **params)
        return x[0]


class Source(NamedTuple):
    """Where a stacked gradient comes from."""

    scan: int  # Scans are numbered in the order in which they run.
    output: int
    way: Way


def traced_back(node: Node) -> tuple[Node, Way]:
    """Returns the earliest stack from which a node is computed layer by layer, and the way."""
    operations = []
    while node.eqn is not None:
        place = _stack_among_operands(node, node.eqn)
        if place is None:
            break
        constants = [x.value for i, x in enumerate(node.operands) if i != place]
        operations.append(_Operation(node.eqn, place, constants))
        node = node.operands[place]
    return node, Way(tuple(reversed(operations)))


def replay(
    jaxpr: Jaxpr,
    consts: Sequence[jax.Array],
    inputs: Sequence[Node],
    stacks: Collection[Node],
    on_scan: Callable[[int, JaxprEqn, list[Node]], list[Node]],
) -> list[Node]:
    """Runs a program, and gives `on_scan` each scan that is as long as a stack, with its number."""
    depths = {stack.shape[:1] for stack in stacks}
    numbers = itertools.count()

    def rule(eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        if any(shape[:1] in depths for shape in interpreter.shapes_in(eqn)):
            if interpreter.is_call(eqn):
                return interpreter.inlined(
                    eqn, operands, rule, lambda x: traced_back(x)[0] in stacks
                )
            if eqn.primitive.name == "scan":
                return on_scan(next(numbers), eqn, operands)
        return interpreter.plainly(eqn, operands)

    return interpreter.evaluate(jaxpr, consts, inputs, rule)


def find(
    jaxpr: Jaxpr, consts: Sequence[jax.Array], weights: dict[str, jax.Array], stacked: Sequence[str]
) -> dict[str, Source | None]:
    """Returns the source of each stacked gradient, or `None` if it is zero.

    The program takes the weights, and its last results are their gradients.
    """
    sources = {}

    def trial(arrays: list[jax.Array]) -> None:
        scan_of: dict[Node, int] = {}

        def on_scan(number: int, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
            results = interpreter.plainly(eqn, operands)
            carry_count = len(interpreter.Scan(eqn, operands).first_carry)
            scan_of.update(dict.fromkeys(results[carry_count:], number))
            return results

        inputs = dict(zip(weights, map(Node, arrays), strict=True))
        out = replay(jaxpr, consts, list(inputs.values()), [inputs[x] for x in stacked], on_scan)
        gradients = dict(zip(weights, out[len(out) - len(weights) :], strict=True))
        for name in stacked:
            origin, way = traced_back(gradients[name])
            if origin in scan_of:
                sources[name] = Source(scan_of[origin], origin.output, way)
            elif origin.is_zero():
                sources[name] = None
            else:
                raise cannot_step(name, _cause(origin))

    jax.eval_shape(trial, list(weights.values()))
    return sources


def cannot_step(name: str, cause: str) -> ValueError:
    return ValueError(
        f"step_in_backward cannot step {name!r} one layer at a time: {cause}. Leave it out of "
        "stacked, and its whole gradient is held and stepped with the rest."
    )


def _cause(origin: Node) -> str:
    if origin.primitive == "scan":
        return "a scan uses it whole in every round, as when that scan is inside another"
    other = f"its gradient comes from {origin.primitive!r}, and not straight from a scan over it"
    return _CAUSES.get(origin.primitive, other)


def _stack_among_operands(node: Node, eqn: JaxprEqn) -> int | None:
    """Returns the place of the operand of which a node is a function layer by layer, if any."""
    name = eqn.primitive.name
    if name in _ENTRY_BY_ENTRY and len(node.operands) == 1:
        return 0
    if name == "transpose" and eqn.params["permutation"][0] == 0:
        return 0
    if name == "reshape" and eqn.params["dimensions"] is None:
        return 0 if node.shape and node.shape[:1] == node.operands[0].shape[:1] else None
    if name in ("mul", "div") and _is_a_number(node.operands[1]):
        return 0
    if name == "mul" and _is_a_number(node.operands[0]):
        return 1
    return None


def _is_a_number(node: Node) -> bool:
    return not np.ndim(node.value) and not isinstance(node.value, jax.core.Tracer)
