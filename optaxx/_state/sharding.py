"""Splitting the optimizer's state over the data-parallel devices, or saying that it is not."""

from __future__ import annotations

import jax
import jax.core
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from optaxx._arguments import check_choice
from optaxx._backends import meshes
from optaxx._dtypes import is_float
from optaxx._state import search
from optaxx._state.classes import Quantized
from optaxx._state.description import describe
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import masks
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Tree


def shard_state(
    inner: optax.GradientTransformation | optax.MultiSteps,
    mesh: Mesh,
    axis: str,
    *,
    already_split: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Splits weight-shaped state over a mesh axis: ZeRO-1.

    Each device keeps and updates its share of the moments, master and slow weights. The
    updates are gathered, so the weights keep their own sharding. A leaf is split on its first
    dimension that the axis divides; one with none stays whole. The state is that of `inner`,
    so a checkpoint opens with or without this wrapper.

    Paper: Rajbhandari et al., [ZeRO](https://arxiv.org/abs/1910.02054), 2020.

    Args:
        inner: The whole optimizer.
        mesh: The mesh of the weights, with automatic or explicit axes.
        axis: The name of its data-parallel axis.
        already_split: The weights that this axis splits, as under FSDP. Their updates are not
            gathered. Only automatic axes need this, since there `jit` hides a weight's sharding.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If the mesh has no such axis.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> with jax.set_mesh(mesh):
        ...     state = shard_state(optaxx.adam(), mesh, "data").init(jnp.ones((64, 3)))
        >>> optax.tree.get(state, "mu").sharding.spec[0]
        'data'
    """
    checked = as_inner("inner", inner)
    check_choice("axis", axis, mesh.axis_names)
    explicit = mesh.axis_types[mesh.axis_names.index(axis)] == AxisType.Explicit

    already_split = masks.check("already_split", False if already_split is None else already_split)

    # A constraint cannot say "anything but this axis". A manual region can.
    whole = PartitionSpec()

    @jax.jit
    def gather(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        return jax.shard_map(
            lambda x: x, mesh=mesh, in_specs=whole, out_specs=whole, axis_names={axis}
        )(arrays)

    def place(x: jax.Array | jax.ShapeDtypeStruct, spec: PartitionSpec) -> Tree:
        sharding = NamedSharding(mesh, spec)
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        if explicit:
            return jax.reshard(x, sharding)
        if isinstance(x, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(x, sharding)
        return jax.device_put(x, sharding)

    def split(x: Leaf, weight: jax.Array) -> Tree:
        """Returns `x`, sharded as the state of `weight` should be."""
        return x if is_sparse(x) else place(x, _split_spec(weight, mesh, axis, explicit))

    def init(params: Tree) -> Tree:
        leaves = Leaves(params)
        weights = leaves.arrays()
        leaves.selected(already_split, "already_split")  # Checks the mask.
        state = checked.init(leaves.replace(map(split, weights, weights)))
        _refuse_stock_muon(state, mesh)

        arrays, structure = jax.tree.flatten(state)
        if not explicit:  # Under `jit`, automatic sharding does not follow `zeros_like`.
            for j, part in enumerate(describe(state, checked.init, leaves)):
                if part.weight is not None and any(x is not None for x in part.axes or ()):
                    spec = _split_spec(weights[part.weight], mesh, axis, explicit)
                    arrays[j] = place(arrays[j], PartitionSpec(*part.split_as(tuple(spec), None)))
        return structure.unflatten(_on_mesh(x, mesh) for x in arrays)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        grads = Leaves(updates, params)
        weights = grads.weights("shard_state")
        inner_params = params
        if explicit:
            updates = grads.replace(map(split, grads, weights))
            inner_params = jax.tree.map(lambda w: split(w, w) if is_float(w) else w, params)
        else:
            updates = grads.replace(grads)
        out, state = checked.update(updates, state, inner_params, **extra)

        steps = Leaves(out, params)
        moves = list(steps)
        dense = {i: move for i, move in enumerate(moves) if not is_sparse(move)}
        if explicit:
            for i, move in dense.items():
                moves[i] = jax.reshard(move, jax.typeof(steps.weights("shard_state")[i]).sharding)
        else:
            listed = steps.selected(already_split, "already_split")
            for i, move in gather({i: x for i, x in dense.items() if not listed[i]}).items():
                moves[i] = move
        return steps.replace(moves), state

    return transformation(init, update, "shard_state")


def replicated(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Tells `inner` that every device has the same copy of every leaf. Put it outermost.

    Inside `pmap` and `shard_map(check_vma=False)`, JAX does not say whether a leaf is a shard or
    a copy, so anything that sums over a leaf raises. Under this wrapper, each device sums over its
    own copy. Average the gradients first, with `pmean`. Anywhere else it changes nothing.

    With a deferred optimizer, give `catch_up` the ids of all the devices, from
    `jax.lax.all_gather`, so that the copies stay equal.

    Args:
        inner: The whole optimizer.

    Returns:
        A gradient transformation with the state of `inner`.

    Examples:
        >>> tx = replicated(optaxx.clip_by_global_norm(1.0))
        >>> def clip(grads):
        ...     return tx.update(optaxx.pmean(grads, "data"), tx.init(grads))[0]
        >>> print(jax.pmap(clip, "data")(jnp.array([[0.0, 2.0]])))
        [[0. 1.]]
    """
    checked = as_inner("inner", inner)

    def init(params: Tree) -> Tree:
        with meshes.all_replicated():
            return checked.init(params)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        with meshes.all_replicated():
            return checked.update(updates, state, params, **extra)

    return transformation(init, update, "replicated")


def _refuse_stock_muon(state: Tree, mesh: Mesh) -> None:
    for found in search.find(state, optax.contrib.MuonState):
        momentum = found.state.mu
        if isinstance(momentum, Quantized):
            momentum = momentum.codes
        for x in jax.tree.leaves(momentum):
            if x.ndim == 2 and meshes.size(mesh.abstract_mesh, meshes.axes_of(x)) > 1:
                raise ValueError(
                    "optax.contrib.muon cannot multiply matrices that are split over explicit "
                    "axes. Use optaxx.muon, which takes the same arguments."
                )


def _on_mesh(x: object, mesh: Mesh) -> object:
    """Replicates a counter, which on one device would make the second step compile again."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.committed:
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    return x


def _split_spec(weight: jax.Array, mesh: Mesh, axis: str, explicit: bool) -> PartitionSpec:
    """Returns the weight's own spec, as far as it is known, with `axis` added to one dimension."""
    shape = jnp.shape(weight)
    traced = isinstance(weight, jax.core.Tracer)
    sharding = getattr(jax.typeof(weight) if traced else weight, "sharding", None)
    own = meshes.read(getattr(sharding, "spec", PartitionSpec()), len(shape))
    spec = meshes.split_further(own, shape, axis, mesh.abstract_mesh)
    if explicit or not traced:
        return meshes.partition(spec)

    # The weight may be split over other axes that we cannot see, so those are left open.
    entries = [axis if axis in axes else PartitionSpec.UNCONSTRAINED for axes in spec]
    return PartitionSpec(*entries)
