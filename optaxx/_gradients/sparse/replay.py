"""Running the jaxpr of a forward and backward pass, and remembering where each value came from.

`cotangents` walks back through the interpreter's nodes to find a table's gradient as slices. The
dense gradient is computed too, but nothing uses it, so it is removed before XLA sees it.

That walk cannot enter a call, so calls that touch a table are inlined here. Nor can it enter a loop
or a `shard_map`, whose inner values do not exist outside it. Those are rebuilt, with the slices as
further results. A model that looks up `table[ids[t]]` at each step of a scan has the backward pass

    grad, _ = scan(lambda grad, x: (grad + scatter_add(zeros, x.ids, x.rows), None), zeros, xs)

and `_scan` runs in its place

    grad, slices = scan(lambda grad, x: (grad + ..., IndexedSlices(x.ids, x.rows)), zeros, xs)

The stacked slices stand for their sum. They are noted in `Node.added`, where `cotangents` looks.

A scan over a stack of tables instead returns the gradient of one table in each round. That too
comes out as slices, whose ids are then moved on to their own table's place in the stack.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from optaxx._backends import meshes
from optaxx._dtypes import shape_of
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, NotSparseError, values_of
from optaxx._gradients.sparse import collectives, cotangents, lookups, rearranging
from optaxx._gradients.sparse.lookups import TableShapes
from optaxx._tables import pooling
from optaxx._tables.indexed_slices import IndexedSlices


def evaluate(
    jaxpr: Jaxpr, consts: Sequence[jax.Array], args: Sequence[Node], shapes: TableShapes
) -> list[Node]:
    """Replays `jaxpr`, stepping into the calls and scans that touch an array of one of `shapes`."""
    return interpreter.evaluate(jaxpr, consts, args, functools.partial(_replay, shapes))


def _replay(shapes: TableShapes, eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
    name = eqn.primitive.name
    if any(shape in shapes for shape in interpreter.shapes_in(eqn)):
        if interpreter.is_call(eqn):
            rule = functools.partial(_replay, shapes)
            return interpreter.inlined(eqn, operands, rule, lambda x: x.shape in shapes)
        if name in ("scan", "shard_map") and interpreter.has_side_effects(eqn):
            cause = NotSparseError(f"it is used in a {name} with side effects other than printing")
            return [dataclasses.replace(x, added=cause) for x in interpreter.plainly(eqn, operands)]
        if name == "scan":
            return _scan(eqn, operands, shapes)
        if name == "shard_map":
            return _shard_map(eqn, operands, shapes)
        if name == "gather" and operands[0].shape in shapes:
            return [Node(lookups.look_up(eqn, *operands), eqn, operands)]
        if name in (pooling.pool.name, pooling.dots.name):
            return [Node(lookups.pool(eqn, *operands), eqn, operands)]
    return interpreter.plainly(eqn, operands)


_Added = dict[int, list[IndexedSlices]]  # By the place of a result.


def _shard_map(eqn: JaxprEqn, operands: list[Node], shapes: TableShapes) -> list[Node]:
    """Runs a `shard_map`. Each device's share of a table's gradient comes out as slices too."""
    params = eqn.params
    body, consts = interpreter.opened(params["jaxpr"])
    shard_shapes = set()
    for whole, shard in zip(
        [*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True
    ):
        if shape_of(whole.aval) in shapes:
            shard_shapes.add(shape_of(shard.aval))

    # These are for the results that may be a table's gradient, by their places.
    table_specs = {}
    for place, var in enumerate(eqn.outvars):
        if shape_of(var.aval) in shapes:
            table_specs[place] = meshes.read(params["out_specs"][place], len(shape_of(var.aval)))
    refused: dict[int, NotSparseError] = {}

    def run(*shards: jax.Array) -> tuple[list[jax.Array], _Added]:
        out = evaluate(body, consts, [Node(x) for x in shards], TableShapes(shard_shapes, body))
        added = {}
        for place, spec in table_specs.items():
            shape = shape_of(eqn.outvars[place].aval)
            try:
                terms = cotangents.terms(out[place])
            except NotSparseError as cause:
                refused[place] = cause
                terms = []
            added[place] = [collectives.placed(x, spec, shape) for x in terms]
        return values_of(out), added

    stacked = {place: jax.P(meshes.joined(spec) or None) for place, spec in table_specs.items()}
    mapped = jax.shard_map(
        run,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), stacked),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    values, added = mapped(*values_of(operands))

    results = []
    for place, value in enumerate(values):
        own = refused.get(place) or added.get(place)
        results.append(Node(value, eqn, output=place, added=own, needs=operands))
    return results


def _scan(eqn: JaxprEqn, operands: list[Node], shapes: TableShapes) -> list[Node]:
    """Runs a scan. What it adds to a table's gradient in each round is stacked, as slices."""
    scan = interpreter.Scan(eqn, operands)
    carry_count = len(scan.first_carry)
    refused: dict[int, NotSparseError] = {}

    def step(
        carry: list[jax.Array], inputs: tuple[jax.Array, list[jax.Array]]
    ) -> tuple[list[jax.Array], tuple[list[jax.Array], _Added]]:
        old_carry = [Node(x) for x in carry]
        number, xs = inputs
        parts = []
        for x, stack in zip(xs, scan.scanned, strict=True):
            parts.append(Node(x, in_stack=(stack, number) if stack.shape in shapes else None))
        out = scan.round(old_carry, parts, functools.partial(_replay, shapes))
        added = {}
        for place, old in enumerate(old_carry):
            if old.shape in shapes:
                try:
                    added[place] = _added_to(old, out[place])
                except NotSparseError as cause:
                    refused[place] = cause
        for place, var in enumerate(eqn.outvars[carry_count:], carry_count):
            if shape_of(var.aval) in shapes:
                try:
                    added[place] = cotangents.terms(out[place])
                except NotSparseError as cause:
                    refused[place] = NotSparseError(f"a scan runs over its rows, and there {cause}")
        return values_of(out[:carry_count]), (values_of(out[carry_count:]), added)

    start = values_of(scan.first_carry)
    inputs = jnp.arange(scan.options["length"], dtype=jnp.int32), values_of(scan.scanned)
    carry, (stacks, added) = jax.lax.scan(step, start, inputs, **scan.options)

    results = []
    for place, value in enumerate(carry):
        own = refused.get(place) or added.get(place)
        results.append(
            Node(value, eqn, [scan.first_carry[place]], place, added=own, needs=operands)
        )
    for place, stack in enumerate(stacks, carry_count):
        own = refused.get(place)
        if place in added:
            try:
                own = [rearranging.stacked(x, stack.shape) for x in added[place]]
            except NotSparseError as cause:
                own = cause
        results.append(Node(stack, eqn, output=place, added=own, needs=operands))
    return results


def _added_to(old: Node, new: Node) -> list[IndexedSlices]:
    """Returns what a round of a scan adds to its carry. It must do nothing else to it."""
    summands = new.summands()
    others = [x for x in summands if x is not old]
    if len(others) != len(summands) - 1:
        raise NotSparseError("it is the carry of a scan, and changes there")
    return cotangents.terms_of_all(others)
