"""The leaves that have the same number of layers, and their step, one layer at a time."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.core
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import same_kind, widen
from optaxx._precision.storage import formats
from optaxx._precision.storage.rounding_noise import CountAndRows, seeds_rounding
from optaxx._state import search
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import ClipState, LayerRatesState, LazyState, StackState
from optaxx._state.description import describe
from optaxx._state.placement import init_at_once
from optaxx._state.traits import Holds
from optaxx._state.wrapping import Inner, Transformation, transformation
from optaxx._tables.arithmetic import map_values
from optaxx._tables.indexed_slices import is_sparse
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, require_state_shape
from optaxx._types import T, Tree

Arrays: TypeAlias = dict[int, jax.Array]
"""Some arrays of a state, by their places among its leaves."""

LAYER_MAP = "each_layer"
"""The name of the loop over the layers, by which `step_in_backward` finds it in a program."""


class Stack:
    """The state of one stack before a step.

    Attributes:
        layered: The arrays that have a first axis for the layers.
        shared: The counts and settings, which are the same for every layer.
    """

    def __init__(self, inner: Inner, state: StackState) -> None:
        self._inner = inner
        arrays, self._structure = jax.tree.flatten(state.inner_state)
        self.layered: Arrays = {}
        self.shared: Arrays = {}
        self._fields = _field_of_each_array(state.inner_state)
        for place, field in enumerate(self._fields):
            (self.shared if _is_shared(field) else self.layered)[place] = arrays[place]

    def step(
        self, layer: jax.Array, grads: Tree, params: Tree, arrays: Arrays, **extra: object
    ) -> tuple[Tree, Arrays]:
        """Steps one layer, given its slices of `layered`. Returns its updates, and all arrays."""
        old = arrays | self.shared
        leaves: list[Tree] = [old[place] for place in range(len(old))]
        for place, field in enumerate(self._fields):
            if seeds_rounding(field, params):
                leaves[place] = CountAndRows(old[place], {}, layer)

        wide = Leaves(grads).replace(map(widen, Leaves(grads)))
        state = self._structure.unflatten(leaves)
        updates, state = self._inner.update(wide, state, params, **extra)

        new = {}
        for place, array in enumerate(self._structure.flatten_up_to(state)):
            array = jnp.asarray(CountAndRows.of(array).count)
            if array.dtype != old[place].dtype and same_kind(array, old[place]):
                array = array.astype(old[place].dtype)
            new[place] = array
        return updates, new

    def with_arrays(self, arrays: Arrays) -> StackState:
        return StackState(self._structure.unflatten(arrays[j] for j in range(len(arrays))))


def by_layer(inner: Inner) -> Transformation:
    """Returns `inner` for parameters that all have the same number of layers."""

    def unplaced_init(params: Tree) -> StackState:
        if not Leaves(params).names:
            return StackState(inner.init(params))
        state = jax.vmap(functools.partial(formats.init_wide, inner.init))(_whole_layers(params))
        arrays, structure = jax.tree.flatten(state)
        for place, field in enumerate(_field_of_each_array(state)):
            if _is_shared(field):
                arrays[place] = arrays[place][0]
            elif _is_a_key_for_each_layer(arrays[place]):  # Or all would draw the same noise.
                layers = jnp.arange(len(arrays[place]))
                arrays[place] = jax.vmap(jax.random.fold_in)(arrays[place], layers)
        return StackState(structure.unflatten(arrays))

    def init(params: Tree) -> StackState:
        state = check_order(init_at_once(unplaced_init, params))
        return _placed(state, unplaced_init, Leaves(params))

    def update(
        updates: Tree, state: StackState, params: Tree = None, **extra: object
    ) -> tuple[Tree, StackState]:
        grads = Leaves(updates, params)
        if not grads.names:  # Every gradient is `None`.
            return updates, state
        _refuse_to_densify(grads, state)
        stack = Stack(inner, state)
        depth = next(iter(grads)).shape[0]
        _require_depth(stack, depth)
        has_rates = bool(search.find(state, LayerRatesState))

        def step(layer: jax.Array, inputs: tuple[Tree, Tree, Arrays]) -> tuple[Tree, Arrays]:
            # Only a rate for each layer needs to be told. A keyword reaches users' links too.
            place = {"is_this_layer": jnp.arange(depth) == layer} if has_rates else {}
            return stack.step(layer, *inputs, **(extra | place))

        dense = [map_values(widen, g).to_dense() if is_sparse(g) else g for g in grads]
        inputs = _whole_layers((grads.replace(dense), params, stack.layered))
        out, arrays = _map_layers(step, depth, inputs)

        for place in stack.shared:
            arrays[place] = arrays[place][0]
        for place, old in stack.layered.items():
            arrays[place] = _split_like(arrays[place], old)
        # A frozen leaf's gradient must not be read, even for this.
        models = dense if params is None else grads.weights("per_layer")
        moves = map(_split_like, grads.of(out, "update"), models)
        return grads.replace(moves, out), stack.with_arrays(arrays)

    return transformation(init, update, "stack")


def _refuse_to_densify(grads: Leaves, state: StackState) -> None:
    tables = [name for name, g in zip(grads.names, grads, strict=True) if is_sparse(g)]
    if tables and search.find(state, LazyState):
        raise ValueError(
            f"per_layer would make the gradient of {paths.preview(tables)} dense, so that lazy "
            "would step every row. Leave the tables out of stacked, and give lazy as rest=. It "
            "takes a stack of tables as it is."
        )


def _require_depth(stack: Stack, depth: int) -> None:
    """Raises if a state was made for another number of layers."""
    for array in stack.layered.values():
        require_state_shape("per_layer", array.shape, (depth, *array.shape[1:]), "layers")


def _field_of_each_array(state: Tree) -> list[search.Field]:
    fields = []
    for field in search.fields(state):
        fields += [field] * len(jax.tree.leaves(field.tree))
    return fields


def _is_shared(field: search.Field) -> bool:
    """Whether a field is known to be the same for every layer."""
    if isinstance(field.state, ClipState):  # Its norm belongs to no weight, but to the layer.
        return False
    is_a_count = field.name in search.traits_of(field.state).steps
    return is_a_count or search.holds(field.state, field.name) is Holds.SHARED


def _is_a_key_for_each_layer(x: jax.Array) -> bool:
    return x.ndim == 1 and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _map_layers(fn: Callable[[jax.Array, T], Tree], depth: int, stacks: T) -> tuple[Tree, Arrays]:
    """Stacks `fn(layer, slices)`. Outside `jit`, a scan would be compiled on every step."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(stacks)):
        layers = jnp.arange(depth, dtype=jnp.int32)
        with jax.named_scope(LAYER_MAP):
            return jax.lax.map(lambda x: fn(*x), (layers, stacks))
    results = [fn(jnp.int32(layer), layer_of(stacks, layer)) for layer in range(depth)]
    return jax.tree.map(lambda *layers: jnp.stack(layers), *results)


def layer_of(stacks: T, layer: jax.Array | int) -> T:
    """Returns one layer of each array."""
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, layer, keepdims=False), stacks)


def _whole_layers(stacks: T) -> T:
    """Takes any explicit mesh axis off the layers' axis, which a loop could not run along."""

    def whole(x: jax.Array) -> jax.Array:
        layer_axes, *rest = meshes.spec_of(x)
        return meshes.reshard(x, [(), *rest], meshes.mesh_of(x)) if layer_axes else x

    return jax.tree.map(whole, stacks)


def _split_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """A loop over the layers gathers their axis, so its results must be split again."""
    mesh = meshes.mesh_of(model)
    x = meshes.reshard(x, meshes.spec_of(model), mesh)
    if mesh.auto_axes and not _is_a_key_for_each_layer(x):
        # The compiler splits a select as its operands are, and only later sees that it is idle.
        return jnp.where(False, model.astype(x.dtype), x)
    return x


def _placed(state: StackState, init: Callable[[Tree], Tree], weights: Leaves) -> StackState:
    """Splits each array of a new state as its weight is. `vmap` does not carry that over."""
    arrays, structure = jax.tree.flatten(state)
    stacks = weights.arrays()
    if meshes.mesh_of(*stacks).empty:
        return state
    for place, part in enumerate(describe(state, init, weights)):
        if part.weight is None:
            continue
        weight = stacks[part.weight]
        if isinstance(weight, jax.core.Tracer):
            spec = part.split_as(meshes.spec_of(weight), ())
            arrays[place] = meshes.reshard(arrays[place], spec, meshes.mesh_of(weight))
        elif isinstance(weight.sharding, jax.NamedSharding):
            spec = part.split_as(meshes.read(weight.sharding.spec, weight.ndim), ())
            sharding = weight.sharding.update(spec=meshes.partition(spec))
            arrays[place] = jax.device_put(arrays[place], sharding)
    return structure.unflatten(arrays)
