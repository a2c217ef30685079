"""Between the trees that users pass to a step, and the plain arrays that it works on."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import jax

from optaxx._dtypes import is_float
from optaxx._gradients import interpreter
from optaxx._state import search
from optaxx._state.base import check_state, require_parameters
from optaxx._state.host_memory import where_it_was
from optaxx._steps.ordinary import Loss, Outcome
from optaxx._trees import flax_boxes
from optaxx._types import Tree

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

        is_of_nnx = flax_boxes.is_of_an_nnx_optimizer(state)
        if is_of_nnx:
            weights, state = flax_boxes.unbox((weights, state))

        def with_weights(weights: Tree) -> Params:
            new = iter(jax.tree.leaves(weights))
            return structure.unflatten(next(new) if trained else x for x, trained in pairs)

        def loss(weights: Tree) -> Value:
            return interpreter.call_purely(lambda p: fun(p, *args, **kwargs), with_weights(weights))

        out = run(loss, weights, state)
        new_state = where_it_was(out.state, state)
        if is_of_nnx:
            new_state = flax_boxes.rebox(new_state, opt_state)
        return with_weights(out.weights), new_state, cast(Value, out.result), out.norm

    return step


def _are_trained(params: Tree) -> list[bool]:
    # In an Equinox model, a Python float is a setting, such as the rate of a dropout.
    has_settings = flax_boxes.has_a(params, "equinox.", "Module")
    are_statistics = search.within(params, flax_boxes.is_statistic)
    flags = []
    for x, is_statistic in zip(jax.tree.leaves(params), are_statistics, strict=True):
        is_setting = has_settings and isinstance(x, float)
        flags.append(is_float(x) and not is_setting and not is_statistic)
    return flags
