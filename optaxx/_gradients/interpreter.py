"""The usual interpreter of a jaxpr, in which each value is a `Node` that remembers its operands.

A caller gives a `Rule`, which runs each equation. It may run it `plainly`, step into a call, or
put something else in its place. What is no longer needed is removed before XLA sees it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optaxx._backends import meshes
from optaxx._dtypes import shape_of
from optaxx._tables.indexed_slices import IndexedSlices
from optaxx._trees import paths
from optaxx._types import Shape, T

KEEPS_VALUES = {"copy", "name", "pvary", "reshard", "sharding_constraint"}


class NotSparseError(Exception):
    """The table has a use that is not a lookup. The message gives the cause."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A value, with the equation and the operands that gave it."""

    value: jax.Array
    eqn: JaxprEqn | None = None
    operands: Sequence["Node"] = ()
    output: int = 0  # Which of the equation's results it is.
    # For a result of `scan` or `shard_map`: what that added to the operands, or why not slices.
    added: Sequence[IndexedSlices] | NotSparseError | None = None
    needs: Sequence["Node"] = ()  # For such a result: all that went into it.
    # For what a round of a scan gets of a stack: that stack, and the number of the round.
    in_stack: tuple["Node", jax.Array] | None = None

    @property
    def primitive(self) -> str:
        return self.eqn.primitive.name if self.eqn else "input"

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)

    def replicated(self) -> jax.Array:
        """Returns the value, with no explicit mesh axis in its type."""
        return meshes.replicate(jnp.asarray(self.value))

    def typed(self) -> jax.Array:
        """Returns the value, with the explicit mesh axes that it had before a lookup hid them.

        JAX runs a lookup that has an `out_sharding` with automatic axes.
        """
        x = jnp.asarray(self.value)
        here = jax.sharding.get_abstract_mesh()
        if not jax.typeof(x).sharding.mesh.are_all_axes_auto or here.are_all_axes_auto:
            return x
        todo = [self]
        for node in todo:
            mesh = jax.typeof(node.value).sharding.mesh
            if mesh.explicit_axes:
                return meshes.reshard(x, meshes.spec_of(node.value), mesh)
            kept = (y for y in node.operands if y.shape and y.shape == self.shape[: len(y.shape)])
            todo += [y for y in kept if y not in todo]
        return meshes.replicate(x)

    def is_zero(self) -> bool:
        """Whether it is known to be all zeros."""
        if self.primitive in (*KEEPS_VALUES, "broadcast_in_dim", "convert_element_type"):
            return self.operands[0].is_zero()
        constant = self.eqn is None and not isinstance(self.value, jax.core.Tracer)
        return constant and not np.any(self.value)

    def is_constant_along(self, axis: int) -> bool:
        """Whether it is known to have been broadcast along `axis`."""
        if not self.shape or self.shape[axis] == 1:
            return True
        if self.eqn and self.primitive == "broadcast_in_dim":
            kept = self.eqn.params["broadcast_dimensions"]
            return axis not in kept or self.operands[0].is_constant_along(kept.index(axis))
        elementwise = self.primitive in (*KEEPS_VALUES, "convert_element_type", "mul", "div", "neg")
        return elementwise and all(x.is_constant_along(axis) for x in self.operands)

    def summands(self) -> list["Node"]:
        """Returns the nodes whose sum it is."""
        found = []
        todo: list[Node] = [self]  # A sum of a thousand lookups is too deep for recursion.
        while todo:
            node = todo.pop()
            has_equal_shapes = all(x.shape == node.shape for x in node.operands)
            if node.primitive in ("add_any", "add") and has_equal_shapes:
                todo += reversed(node.operands)
            else:
                found.append(node)
        return found


P = TypeVar("P")
Rule: TypeAlias = Callable[[JaxprEqn, list[Node]], list[Node]]

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}


def evaluate(
    jaxpr: Jaxpr, consts: Sequence[jax.Array], args: Sequence[Node], rule: Rule
) -> list[Node]:
    """Runs a program, with each of its equations given to `rule`."""
    known = dict(zip(jaxpr.constvars, map(Node, consts), strict=True))
    known.update(zip(jaxpr.invars, args, strict=True))

    def read(var: Var | Literal) -> Node:
        return Node(var.val) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with eqn.ctx.manager, source_info_util.set_name_stack(names):
            results = rule(eqn, [read(var) for var in eqn.invars])
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def plainly(eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
    """Runs an equation as it is."""
    out = eqn.primitive.bind(*values_of(operands), **eqn.primitive.get_bind_params(eqn.params))
    values = out if eqn.primitive.multiple_results else [out]
    return [Node(value, eqn, operands, output) for output, value in enumerate(values)]


def is_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS


def inlined(
    eqn: JaxprEqn, operands: list[Node], rule: Rule, is_weight: Callable[[Node], bool]
) -> list[Node]:
    """Steps into a call. The operands of which `is_weight` holds are passed on untouched."""
    if eqn.params.get("prevent_cse") and eqn.params.get("differentiated"):
        # This is what keeps XLA from undoing `jax.checkpoint`.
        held = [i for i, x in enumerate(operands) if not is_weight(x)]
        values = jax.lax.optimization_barrier([operands[i].value for i in held])
        for i, value in zip(held, values, strict=True):
            operands[i] = Node(value, needs=[operands[i]])
    return evaluate(*opened(eqn.params[_CALLS[eqn.primitive.name]]), operands, rule)


class Scan:
    """The parts of a scan's equation.

    Attributes:
        fixed: The operands that every round gets whole.
        first_carry: Those that start the carry.
        scanned: Those of which each round gets one slice.
        options: The keywords for `jax.lax.scan`.
    """

    def __init__(self, eqn: JaxprEqn, operands: list[Node]) -> None:
        self._body, self._consts = opened(eqn.params["jaxpr"])
        # JAX's versions name these counts differently. But only what is scanned changes its shape.
        carry_count = _count_of_same_shapes(eqn.outvars, self._body.outvars)
        unscanned_count = _count_of_same_shapes(eqn.invars, self._body.invars)
        self.fixed = operands[: unscanned_count - carry_count]
        self.first_carry = operands[len(self.fixed) : unscanned_count]
        self.scanned = operands[unscanned_count:]
        self.options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}

    def round(self, carry: Sequence[Node], slices: Sequence[Node], rule: Rule) -> list[Node]:
        """Runs the body once. It returns the new carry, followed by the slices of the stacks."""
        return evaluate(self._body, self._consts, [*self.fixed, *carry, *slices], rule)


def shapes_in(eqn: JaxprEqn) -> list[Shape]:
    """Returns the shapes of an equation's operands and results."""
    return [shape_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]


def values_of(nodes: Sequence[Node]) -> list[jax.Array]:
    return [node.value for node in nodes]


def opened(body: Jaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """Returns the jaxpr and the constants of one that may be closed."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def without_dead_code(fn: Callable[[list[jax.Array]], T], arrays: list[jax.Array]) -> T:
    """Returns `fn(arrays)`, less the dense gradients that nothing uses, also outside `jit`."""
    # JAX may move this name. Imported here, it could not then break `import optaxx`.
    from jax.interpreters.partial_eval import dce_jaxpr

    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(arrays)
    live, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return jax.tree.structure(shapes).unflatten(jax.core.eval_jaxpr(live, traced.consts, *arrays))


def call_purely(fun: Callable[[P], T], params: P) -> T:
    """`nnx.value_and_grad` carries a model's changes out. Here they would be lost unseen."""
    before = paths.nnx_extras(params)
    out = fun(params)
    changed = [k for k, x in paths.nnx_extras(params).items() if x is not before.get(k)]
    if changed:
        raise ValueError(
            f"fun changed {paths.preview(changed)} in place, which would be lost. Pass only the "
            "parameters from nnx.split(model, nnx.Param, ...), and return the rest with has_aux."
        )
    return out


def _count_of_same_shapes(outside: Sequence[Var | Literal], inside: Sequence[Var | Literal]) -> int:
    pairs = zip(outside, inside, strict=True)
    return sum(shape_of(a.aval) == shape_of(b.aval) for a, b in pairs)
