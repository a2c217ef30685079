"""Between the trees that users pass to a step, and the plain arrays that it works on."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import jax

from optaxx._dtypes import is_float
from optaxx._gradients import interpreter
from optaxx._state.base import check_state, require_parameters
from optaxx._steps.ordinary import Loss, Outcome
from optaxx._trees import flax_boxes
from optaxx._types import T, Tree

Params = TypeVar("Params")
Rest = ParamSpec("Rest")
Value = TypeVar("Value")

Run: TypeAlias = Callable[[Loss, Tree, Tree], Outcome]
"""A step, as a function of the loss, the weights and the state."""


def as_step(
    fun: Callable[Concatenate[Params, Rest], Value], run: Run
) -> Callable[Concatenate[Params, Tree, Rest], tuple[Params, Tree, Value, jax.Array]]:
    """Returns the function that the user calls."""
    if not callable(fun):
        raise TypeError(f"fun must be the loss function, got {type(fun).__name__}. It comes first.")

    def step(
        params: Params, opt_state: Tree, *args: Rest.args, **kwargs: Rest.kwargs
    ) -> tuple[Params, Tree, Value, jax.Array]:
        check_state(opt_state)
        require_parameters(params)
        params = flax_boxes.read_mutable(params)
        state = flax_boxes.read_mutable(opt_state)
        leaves, structure = jax.tree.flatten(params)
        is_trained = _are_trained(params)
        pairs = list(zip(leaves, is_trained, strict=True))
        weights = structure.unflatten(x if trained else None for x, trained in pairs)

        # `nnx.Optimizer` puts its state into boxes of its own, and steps without any.
        is_of_nnx = _has_a(state, "flax.", "OptState")
        if is_of_nnx:
            weights, state = flax_boxes.unbox((weights, state))

        def with_weights(weights: Tree) -> Params:
            new = iter(jax.tree.leaves(weights))
            return structure.unflatten(next(new) if trained else x for x, trained in pairs)

        def loss(weights: Tree) -> Value:
            return interpreter.call_purely(lambda p: fun(p, *args, **kwargs), with_weights(weights))

        out = run(loss, weights, state)
        new_state = _where_it_was(out.state, state)
        if is_of_nnx:
            new_state = flax_boxes.rebox(new_state, opt_state)
        return with_weights(out.weights), new_state, cast(Value, out.result), out.norm

    return step


def is_on_host(x: jax.Array) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(tree: T) -> T:
    """Fetches any arrays that are in host memory."""

    def fetched(x: jax.Array) -> jax.Array:
        return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x

    return jax.tree.map(fetched, tree)


def _where_it_was(new_state: T, old_state: Tree) -> T:
    if not any(map(is_on_host, jax.tree.leaves(old_state))):
        return new_state

    def placed(new: jax.Array, old: jax.Array) -> jax.Array:
        must_move = is_on_host(old) and not is_on_host(new)
        return jax.device_put(new, jax.memory.Space.Host) if must_move else new

    return jax.tree.map(placed, new_state, old_state)


def _are_trained(params: Tree) -> list[bool]:
    """In an Equinox model, a Python float is a setting, such as the rate of a dropout."""
    has_settings = _has_a(params, "equinox.", "Module")
    leaves = jax.tree.leaves(params)
    return [is_float(x) and not (has_settings and isinstance(x, float)) for x in leaves]


def _has_a(tree: Tree, package: str, ending: str) -> bool:
    def is_one(node: Tree) -> bool:
        return flax_boxes.is_a(node, package, ending)

    return any(map(is_one, jax.tree.leaves(tree, is_leaf=is_one)))
