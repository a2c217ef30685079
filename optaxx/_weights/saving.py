"""Loading and saving weights with all their digits."""

from __future__ import annotations

from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp

from optaxx._backends import meshes
from optaxx._dtypes import dtype_of, is_half, shape_of, wide_dtype
from optaxx._precision.storage import precise_weights, weight_average
from optaxx._state import search
from optaxx._state.base import check_state, require_parameters
from optaxx._state.classes import AverageState
from optaxx._trees import paths
from optaxx._types import Tree

Params = TypeVar("Params")
State = TypeVar("State")


def get_master_weights(params: Params, opt_state: Tree) -> Params:
    """The weights in float32 or wider, with the digits that `master_weights` keeps.

    Args:
        params: The parameters.
        opt_state: The state of the whole optimizer.

    Returns:
        A tree like `params`. A half-precision leaf that has no master weight is only widened.

    Raises:
        ValueError: If the state belongs to other parameters.

    Examples:
        >>> tx, w = optaxx.master_weights(optaxx.sgd(2**-10), bits=24), jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(w, tx.init(w), w)
        >>> w = optax.apply_updates(w, updates)
        >>> print(w, get_master_weights(w, state))
        [1] [0.999]
    """
    check_state(opt_state)
    require_parameters(params)
    weights = precise_weights.weights(params, opt_state)
    return paths.updated(params, {k: w.precise() for k, w in weights.items() if is_half(w.value)})


def set_master_weights(params: Params, opt_state: State, weights: Tree) -> tuple[Params, State]:
    """Loads a float32 checkpoint into half-precision parameters and their master weights.

    Args:
        params: The parameters. The result has their dtypes and their sharding.
        opt_state: The state of the whole optimizer. Its master weights change. An average
            keeps its value, unless no step has been taken yet.
        weights: A tree with the paths and shapes of `params`.

    Returns:
        The parameters and the state. Keep both.

    Raises:
        ValueError: If `weights` or the state do not fit the parameters.

    Examples:
        >>> tx, w = optaxx.master_weights(optaxx.adam()), jnp.zeros(1, jnp.bfloat16)
        >>> w, state = set_master_weights(w, tx.init(w), jnp.array([1.001]))
        >>> print(w, get_master_weights(w, state))
        [1] [1.001]
    """
    check_state(opt_state)
    require_parameters(params)
    old = precise_weights.weights(params, opt_state)
    loaded = paths.named(weights)
    missing = old.keys() - loaded.keys()
    surplus = loaded.keys() - paths.named(params).keys()
    odd = sorted(missing | surplus)
    if odd:
        raise ValueError(f"Only one of weights and params has {paths.preview(odd)}.")
    values = dict(loaded)
    extras = {}
    for name, weight in old.items():
        if shape_of(loaded[name]) != shape_of(weight.value):
            raise ValueError(
                f"weights has {name!r} with shape {shape_of(loaded[name])}, but the parameter has "
                f"shape {shape_of(weight.value)}."
            )
        target = _placed(jnp.asarray(loaded[name], wide_dtype(weight.value)), weight.value)
        new = weight.holding(target)
        values[name] = jnp.array(new.value, dtype_of(weight.value))
        if weight.extra is not None and new.extra is not None:
            extras[name] = _placed(jnp.array(new.extra), weight.extra)
    opt_state = search.rewrite(opt_state, AverageState, lambda x: weight_average.settled(x, old))
    return paths.updated(params, values), precise_weights.with_extras(opt_state, extras)


def _placed(x: jax.Array, like: jax.Array) -> jax.Array:
    if isinstance(like, jax.core.Tracer):
        return meshes.reshard(x, meshes.spec_of(like), meshes.mesh_of(like))
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x
