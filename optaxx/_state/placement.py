"""Where each array of an optimizer's state belongs, and making a state straight into place."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.core
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optaxx._backends import dataflow, meshes
from optaxx._backends.meshes import Axes
from optaxx._dtypes import shape_of
from optaxx._state.description import describe
from optaxx._state.probing import Init
from optaxx._state.wrapping import Optimizer, as_inner
from optaxx._trees import flax_boxes
from optaxx._trees.leaves import Leaves
from optaxx._types import T, Tree


def state_shardings(tx: Optimizer, params: Tree) -> Tree:
    """The sharding of each array of `tx.init(params)`, found without allocating any.

    Use it as `out_shardings`, to initialise a state straight into place, or to restore one with
    Orbax. State that belongs to a weight is split as that weight is, on the axes that it shares
    with it, and further under `shard_state`. Counts and other shared arrays are replicated.

    Args:
        tx: The whole optimizer.
        params: The parameters, as arrays or as `jax.ShapeDtypeStruct`s with shardings. The mesh may
            have automatic or explicit axes. A leaf with no sharding counts as replicated.

    Returns:
        A tree like the state, with a sharding for each array.

    Raises:
        ValueError: If no parameter has a sharding.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> rows = jax.NamedSharding(mesh, jax.P("data", None))
        >>> table = jax.ShapeDtypeStruct((8000, 16), jnp.float32, sharding=rows)
        >>> found = state_shardings(optaxx.adagrad(0.1, row_wise=True), table)
        >>> print(*optax.tree.get(found, "sum_of_squares").spec)
        data
    """
    return _shardings(as_inner("tx", tx).init, Leaves(flax_boxes.read_mutable(params)))


def init_at_once(init: Callable[[Tree], T], params: Tree) -> T:
    """Returns `init(params)` as one program, which stores only its result.

    Run one operation at a time, an `init` that widens the weights or narrows a state would hold
    all of those in float32.
    """
    weights = Leaves(params)
    arrays = weights.arrays()
    placed = [x for x in arrays if not isinstance(x, jax.core.Tracer) and _is_committed(x)]
    is_abstract = any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in arrays)
    is_spread_by_hand = len({frozenset(x.devices()) for x in placed}) > 1
    if not arrays or is_abstract or is_spread_by_hand:
        return init(params)

    shardings = _shardings(init, weights) if placed else None
    return jax.jit(lambda arrays: init(weights.replace(arrays)), out_shardings=shardings)(arrays)


def _is_committed(x: object) -> bool:
    return isinstance(x, jax.Array) and x.committed


def _shardings(init: Init, weights: Leaves) -> Tree:
    given = [getattr(w, "sharding", None) for w in weights]
    known = [x for x in given if x is not None]
    if not known:
        raise ValueError(
            "No parameter has a sharding. Pass arrays, or ShapeDtypeStructs with sharding=, and "
            "call state_shardings outside jit."
        )
    first = next((x for x in known if isinstance(x, NamedSharding)), known[0])

    def flat_init(arrays: list[jax.Array]) -> Tree:
        return init(weights.replace(arrays))

    traced, state = jax.make_jaxpr(flat_init, return_shape=True)(weights.arrays())
    if not isinstance(first, NamedSharding):
        return jax.tree.map(lambda _: first, state)

    everywhere = first.update(spec=PartitionSpec())
    shapes = [shape_of(weight) for weight in weights]
    parts = describe(state, init, weights)
    found: list[Sharding] = []
    for part, mesh_axes in zip(parts, _asked_for(traced.jaxpr), strict=True):
        if part.weight is None:
            found.append(everywhere)
            continue
        shape = shapes[part.weight]
        sharding = given[part.weight]
        if not isinstance(sharding, NamedSharding):
            sharding = everywhere
        spec = meshes.read(sharding.spec, len(shape))
        for axis in mesh_axes:
            spec = meshes.split_further(spec, shape, axis, sharding.mesh.abstract_mesh)
        found.append(sharding.update(spec=meshes.partition(part.split_as(spec, ()))))
    return jax.tree.structure(state).unflatten(found)


def _asked_for(jaxpr: Jaxpr) -> list[Axes]:
    """Returns the mesh axes that `init` itself puts each result on, as `shard_state` does.

    Explicit axes show in a result's type. An automatic one shows in a constraint, on the result or
    on an array that it was computed from.
    """

    def of_results(eqn: JaxprEqn, operands: list[Axes]) -> Axes:
        if eqn.primitive.name == "sharding_constraint":
            return _named_in(eqn.params["sharding"])
        return tuple(dict.fromkeys(sum(operands, ())))

    constrained = dataflow.follow(jaxpr, [()] * len(jaxpr.invars), lambda _: (), of_results)
    found = []
    for var, axes in zip(jaxpr.outvars, constrained, strict=True):
        found.append(_named_in(getattr(var.aval, "sharding", None)) + axes)
    return found


def _named_in(sharding: Sharding | None) -> Axes:
    entries = getattr(sharding, "spec", ())
    return tuple(jax.tree.leaves([x for x in entries if x is not PartitionSpec.UNCONSTRAINED]))
