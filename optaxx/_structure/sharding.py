"""Splitting the optimizer's state over the data-parallel devices."""

import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from optaxx._foundations import checks
from optaxx._foundations.dtypes import is_float
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.slices import is_sparse


def shard_state(
    inner: optax.GradientTransformation | optax.MultiSteps, mesh: Mesh, axis: str
) -> optax.GradientTransformationExtraArgs:
    """Splits weight-shaped state over a mesh axis: ZeRO-1 (Rajbhandari et al., 2020).

    Each device keeps and updates its share of the moments, master and slow weights. The
    updates are gathered, so the weights keep their own sharding. A leaf is split on its first
    dimension that the axis divides; one with none stays whole. The state is that of `inner`,
    so a checkpoint opens with or without this wrapper.

    Args:
        inner: The whole optimizer.
        mesh: The mesh of the weights, with automatic or explicit axes.
        axis: The name of its data-parallel axis.

    Raises:
        ValueError: If the mesh has no such axis.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> with jax.set_mesh(mesh):
        ...     state = shard_state(optaxx.adam(), mesh, "data").init(jnp.ones((64, 3)))
        >>> optax.tree.get(state, "mu").sharding.spec[0]
        'data'
    """
    checked = checks.transformation("inner", inner)
    checks.choice("axis", axis, mesh.axis_names)
    explicit = mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit

    def split(x: Any, like: Any) -> Any:
        """`x`, sharded as the state of the weight `like` should be."""
        if not is_float(like) or is_sparse(x) or x is None:
            return x
        sharding = NamedSharding(mesh, _split_spec(like, mesh, axis, explicit))
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        if explicit or not isinstance(x, jax.core.Tracer):
            return jax.device_put(x, sharding) if not explicit else jax.reshard(x, sharding)
        return jax.lax.with_sharding_constraint(x, sharding)

    def init(params: optax.Params) -> optax.OptState:
        state = checked.init(jax.tree.map(split, params, params))
        if not explicit:  # Under `jit`, automatic sharding does not follow `zeros_like`.
            weights = {jnp.shape(w): w for w in Leaves(params)}
            state = jax.tree.map(lambda x: split(x, weights.get(jnp.shape(x))), state)
        return jax.tree.map(lambda x: _on_mesh(x, mesh), state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads = Leaves(updates, params)
        weights = grads.weights("shard_state")
        if explicit:
            updates = grads.replace(map(split, grads, weights))
            params = grads.replace(map(split, weights, weights), params)
        out, state = checked.update(updates, state, params, **extra)
        steps = grads.of(out)
        dense = [i for i, x in enumerate(steps) if not is_sparse(x)]
        if explicit:
            whole = [jax.reshard(steps[i], jax.typeof(weights[i]).sharding) for i in dense]
        else:
            # A constraint cannot say "anything but this axis". A manual region can.
            none = PartitionSpec()
            gather = jax.shard_map(
                lambda x: x, mesh=mesh, in_specs=none, out_specs=none, axis_names={axis}
            )
            whole = jax.jit(gather)([steps[i] for i in dense])
        for i, x in zip(dense, whole, strict=True):
            steps[i] = x
        return grads.replace(steps, out), state

    return optax.GradientTransformationExtraArgs(init, update)


def _on_mesh(x: Any, mesh: Mesh) -> Any:
    """Replicates a counter, which on one device would make the second step compile again."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed:
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    return x


def _split_spec(weight: Any, mesh: Mesh, axis: str, explicit: bool) -> PartitionSpec:
    """The weight's own spec, as far as it is known, with `axis` added to one dimension."""
    shape, traced = jnp.shape(weight), isinstance(weight, jax.core.Tracer)
    sharding = getattr(jax.typeof(weight) if traced else weight, "sharding", None)
    own = [*getattr(sharding, "spec", ()), *[None] * len(shape)][: len(shape)]
    names = [(x,) if isinstance(x, str) else x or () for x in own]
    spec: list[Any] = [PartitionSpec.UNCONSTRAINED] * len(shape) if traced and not explicit else own
    if not any(axis in taken for taken in names):
        for i, taken in enumerate(names):
            if shape[i] % math.prod(mesh.shape[name] for name in (*taken, axis)) == 0:
                spec[i] = (*taken, axis) if taken and (explicit or not traced) else axis
                break
    return PartitionSpec(*spec)
