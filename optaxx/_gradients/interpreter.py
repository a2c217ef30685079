"""The usual interpreter of a jaxpr, in which each value is a `Node` that remembers its operands.

A caller gives a `Rule`, which runs each equation. It may run it `plainly`, step into a call, or
put something else in its place. What is no longer needed is removed before XLA sees it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optaxx._backends import meshes
from optaxx._dtypes import is_float, shape_of
from optaxx._tables.indexed_slices import IndexedSlices
from optaxx._trees import paths
from optaxx._types import Shape, T, Tree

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

    def node_of(var: Var | Literal) -> Node:
        return Node(var.val) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        with as_at(eqn):
            results = rule(eqn, [node_of(var) for var in eqn.invars])
        known.update(zip(eqn.outvars, results, strict=True))
    return [node_of(var) for var in jaxpr.outvars]


@contextlib.contextmanager
def as_at(eqn: JaxprEqn) -> Iterator[None]:
    """Inside the block, JAX has the settings and the names that it had at an equation."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with eqn.ctx.manager, source_info_util.set_name_stack(names):
        yield


def read(values: Mapping[Var, jax.Array], var: Var | Literal) -> jax.Array:
    return var.val if isinstance(var, Literal) else values[var]


def run_in(values: dict[Var, jax.Array], eqn: JaxprEqn) -> None:
    """Runs an equation on these values, and adds its results to them."""
    with as_at(eqn):
        results = values_of(plainly(eqn, [Node(read(values, var)) for var in eqn.invars]))
    values.update(zip(eqn.outvars, results, strict=True))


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
        carry_count = len(eqn.outvars) - len(stacked_results(eqn))
        unscanned_count = len(eqn.invars) - len(scanned_operands(eqn))
        self.fixed = operands[: unscanned_count - carry_count]
        self.first_carry = operands[len(self.fixed) : unscanned_count]
        self.scanned = operands[unscanned_count:]
        self.options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}

    def round(self, carry: Sequence[Node], slices: Sequence[Node], rule: Rule) -> list[Node]:
        """Runs the body once. It returns the new carry, followed by the slices of the stacks."""
        return evaluate(self._body, self._consts, [*self.fixed, *carry, *slices], rule)


def scanned_operands(scan: JaxprEqn) -> list[Var]:
    """Returns the operands of which each round of a scan gets one slice."""
    body, _ = opened(scan.params["jaxpr"])
    return _of_other_shapes(scan.invars, body.invars)


def stacked_results(scan: JaxprEqn) -> list[Var]:
    """Returns the results to which each round of a scan gives one slice."""
    body, _ = opened(scan.params["jaxpr"])
    return _of_other_shapes(scan.outvars, body.outvars)


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation does more than print."""
    harmless = "DebugEffect", "NamedAxisEffect", "OrderedDebugEffect"
    return any(type(effect).__name__ not in harmless for effect in eqn.effects)


def shapes_in(eqn: JaxprEqn) -> list[Shape]:
    """Returns the shapes of an equation's operands and results."""
    return [shape_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]


def values_of(nodes: Sequence[Node]) -> list[jax.Array]:
    return [node.value for node in nodes]


def opened(body: Jaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """Returns the jaxpr and the constants of one that may be closed."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def pruned(
    jaxpr: Jaxpr, is_wanted: Sequence[bool] | None = None, *, keep_arguments: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Returns a program with only what its wanted results need, and which arguments those are."""
    # JAX may move this name. Imported here, it could not then break `import optaxx`.
    from jax.interpreters.partial_eval import dce_jaxpr

    wanted = [True] * len(jaxpr.outvars) if is_wanted is None else is_wanted
    return dce_jaxpr(jaxpr, wanted, instantiate=keep_arguments)


def without_dead_code(fn: Callable[[list[jax.Array]], T], arrays: list[jax.Array]) -> T:
    """Returns `fn(arrays)`, less the dense gradients that nothing uses, also outside `jit`."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(arrays)
    live, _ = pruned(traced.jaxpr, keep_arguments=True)
    return jax.tree.structure(shapes).unflatten(jax.core.eval_jaxpr(live, traced.consts, *arrays))


def are_read(fn: Callable[[list[T]], Tree], trees: list[T]) -> list[bool]:
    """Returns whether the result of `fn(trees)` depends on the floats in each tree."""
    _, is_used = pruned(jax.make_jaxpr(fn)(trees).jaxpr)
    upcoming = iter(is_used)
    found = []
    for tree in trees:
        are_floats = [is_float(x) for x in jax.tree.leaves(tree)]
        own = list(itertools.islice(upcoming, len(are_floats)))
        found.append(any(itertools.compress(own, are_floats)))
    return found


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


def _of_other_shapes(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> list[Var]:
    """JAX's versions count the parts differently, but only what is sliced changes its shape."""
    pairs = zip(outer, inner, strict=True)
    return [cast(Var, a) for a, b in pairs if shape_of(a.aval) != shape_of(b.aval)]
