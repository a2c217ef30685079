"""The ordinary step as one flat list of equations, in which the gradients are marked."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast

import jax
import jax.ad_checkpoint
import jax.core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optaxx._backends import dataflow
from optaxx._dtypes import is_float, shape_of
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, values_of
from optaxx._groups.stack import LAYER_MAP
from optaxx._steps.backward.layerwise import REDUCTIONS
from optaxx._steps.ordinary import Loss, Outcome, Step
from optaxx._trees.leaves import Leaves
from optaxx._types import Shape, Tree

_MARK = "the gradient of "


class Program(NamedTuple):
    """The first argument of its jaxpr is the seed, and the others are the weights and the state."""

    jaxpr: Jaxpr
    inputs: dict[Var, jax.Array]  # The values of its arguments and constants.
    successors: dict[Var, Var | Literal]  # The result that replaces each weight or array of state.
    outcome: Callable[[Sequence[jax.Array]], Outcome]  # From its results.

    @property
    def old(self) -> Sequence[Var]:
        return self.jaxpr.invars[1:]

    def backward_pass(self) -> set[JaxprEqn]:
        """Returns the equations that are computed from the seed. They include the update."""
        return self.downstream_of({self.jaxpr.invars[0]})

    def downstream_of(self, sources: Collection[Var]) -> set[JaxprEqn]:
        reached = set(sources)
        found = set()
        for eqn in self.jaxpr.eqns:
            if not reached.isdisjoint(operands_of(eqn)):
                found.add(eqn)
                reached.update(eqn.outvars)
        return found


def trace(step: Step, loss: Loss, weights: Tree, state: Tree) -> Program:
    def whole_step(seed: jax.Array, weights: Tree, state: Tree) -> Outcome:
        gradient = step.gradient(loss, weights, state, seed)
        return step.apply(loss, gradient._replace(grads=_marked(gradient.grads)))

    nested, shapes = jax.make_jaxpr(whole_step, return_shape=True)(1.0, weights, state)
    arguments = jax.tree.leaves((1.0, weights, state))
    rule = _Flattening(nested.jaxpr, [shape_of(x) for x in jax.tree.leaves(weights)])

    def flattened(*arrays: jax.Array) -> list[jax.Array]:
        nodes = [Node(x) for x in arrays]
        return values_of(interpreter.evaluate(nested.jaxpr, nested.consts, nodes, rule))

    flat = jax.make_jaxpr(flattened)(*arguments)
    jaxpr, _ = interpreter.pruned(flat.jaxpr, keep_arguments=True)
    inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*flat.consts, *arguments], strict=True))

    successors = {}
    if jax.tree.structure((weights, state)) == jax.tree.structure((shapes.weights, shapes.state)):
        successors = dict(zip(jaxpr.invars[1:], jaxpr.outvars, strict=False))
    return Program(jaxpr, inputs, successors, jax.tree.structure(shapes).unflatten)


def operands_of(eqn: JaxprEqn) -> list[Var]:
    return [var for var in eqn.invars if isinstance(var, Var)]


def type_of(var: Var | Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, var.aval)


def size_of(var: Var) -> int:
    return math.prod(shape_of(var.aval))


def marked_leaf(eqn: JaxprEqn) -> str | None:
    """Returns the path of the leaf whose gradient an equation marks, if it is such a mark."""
    is_a_mark = eqn.primitive.name == "name" and eqn.params["name"].startswith(_MARK)
    return eqn.params["name"].removeprefix(_MARK) if is_a_mark else None


def is_layer_map(eqn: JaxprEqn) -> bool:
    """Whether an equation is the loop in which `per_layer` steps the layers of a stack."""
    return eqn.primitive.name == "scan" and str(eqn.source_info.name_stack).endswith(LAYER_MAP)


def _marked(grads: Tree) -> Tree:
    def mark(name: str, leaf: Tree) -> Tree:
        def mark_floats(x: jax.Array) -> jax.Array:
            return jax.ad_checkpoint.checkpoint_name(x, _MARK + name) if is_float(x) else x

        return jax.tree.map(mark_floats, leaf)

    leaves = Leaves(grads)
    return leaves.replace(map(mark, leaves.names, leaves))


class _Flattening:
    """The interpreter's rule that opens whatever would hide a stack or a norm from the planning."""

    def __init__(self, jaxpr: Jaxpr, weight_shapes: Sequence[Shape]) -> None:
        self._depths = {
            (eqn.params["length"],) for eqn in dataflow.equations(jaxpr) if is_layer_map(eqn)
        }
        self._stack_sizes = {math.prod(x) for x in weight_shapes if x[:1] in self._depths}
        self._from_gradients: set[Node] = set()

    def __call__(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        if marked_leaf(eqn) is None and self._from_gradients.isdisjoint(operands):
            return self._of_the_model(eqn, operands)
        results = self._of_the_update(eqn, operands)
        self._from_gradients.update(results)
        return results

    def _of_the_model(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        if interpreter.is_call(eqn) and self._touches_a_stack(eqn):
            return interpreter.inlined(eqn, operands, self, self._is_like_a_stack)
        return interpreter.plainly(eqn, operands)

    def _of_the_update(self, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
        name = eqn.primitive.name
        gives_scalars = not any(shape_of(var.aval) for var in eqn.outvars)
        if interpreter.is_call(eqn):
            return interpreter.inlined(eqn, operands, self, self._is_like_a_stack)
        if name == "custom_jvp_call" and self._touches_a_stack(eqn):
            body, consts = interpreter.opened(eqn.params["call_jaxpr"])
            return interpreter.evaluate(body, consts, operands, self)
        if name == "cond" and gives_scalars and not eqn.effects:
            return self._without_cond(eqn, *operands)
        if name in REDUCTIONS and gives_scalars and self._touches_a_stack(eqn):
            # The first half of this can be done one layer at a time.
            reduce = getattr(jax.lax, name)
            by_layer = reduce(operands[0].value, tuple(range(1, len(operands[0].shape))))
            return [Node(reduce(by_layer, (0,)))]
        return interpreter.plainly(eqn, operands)

    def _without_cond(self, eqn: JaxprEqn, index: Node, *operands: Node) -> list[Node]:
        """Takes measurements in any case, since the gradient is gone by the time of the choice."""

        def results_of(branch: Jaxpr) -> list[Node]:
            return interpreter.evaluate(*interpreter.opened(branch), operands, self)

        if eqn.params.get("branches_platforms"):  # All give the same result as the last.
            return results_of(eqn.params["branches"][-1])
        cases = zip(*map(results_of, eqn.params["branches"]), strict=True)
        return [Node(jax.lax.select_n(index.value, *values_of(case))) for case in cases]

    def _touches_a_stack(self, eqn: JaxprEqn) -> bool:
        return any(shape[:1] in self._depths for shape in interpreter.shapes_in(eqn))

    def _is_like_a_stack(self, node: Node) -> bool:
        return node.shape[:1] in self._depths and math.prod(node.shape) in self._stack_sizes
