"""Sparse gradients from an unchanged model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optaxx._foundations import masks, paths
from optaxx._foundations.dtypes import is_float
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.masks import Mask
from optaxx._sparse import cotangents


def sparse_value_and_grad(
    fun: Callable[..., Any], mask: Mask, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, giving `IndexedSlices` for the masked leaves.

    No table-sized gradient is ever built, and `to_dense()` equals what `jax.grad` gives.
    A masked leaf may be looked up any number of times, by row or by column: with
    `table[ids]`, `jnp.take` or an embedding layer, under `vmap`, `jit` or `jax.checkpoint`,
    after a cast or a scalar factor. Call the result under `jit`, or it compiles every time.

    Args:
        fun: A scalar function of the parameters, and of any further arguments.
        mask: The tables. Other floats get dense gradients, integer arrays float0, and
            leaves that are not arrays `None`.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is a tree of arrays.

    Raises:
        ValueError: When called, if a table has any other use, such as tied output weights,
            an L2 term or a lookup inside `scan`; or if `fun` changes an NNX model in place, as
            dropout does.

    Examples:
        >>> params = {"table": jnp.ones((1000, 8)), "scale": 2.0}
        >>> def loss(params, ids):
        ...     return params["scale"] * params["table"][ids].sum()
        >>> sparse_value_and_grad(loss, "table")(params, jnp.array([3, 7, 3]))[1]["table"]
        IndexedSlices(3 rows of float32[1000, 8])
    """
    mask = masks.check("mask", mask)

    @functools.wraps(fun)
    def value_and_grad(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves = Leaves(params)
        weights, sparse = list(leaves), leaves.selected(mask)
        shapes = {np.shape(w) for w, chosen in zip(weights, sparse, strict=True) if chosen}
        dense = jax.value_and_grad(
            lambda weights: _call_purely(fun, leaves.replace(weights), args, kwargs),
            has_aux=has_aux,
        )
        traced, (value_shape, _) = jax.make_jaxpr(dense, return_shape=True)(weights)
        value_tree = jax.tree.structure(value_shape)

        @jax.jit  # Even when called eagerly, so that the dense gradients are never computed.
        def run(consts: Any, weights: Any) -> Any:
            inputs = [cotangents.Node(w) for w in weights]
            out = cotangents.evaluate(traced.jaxpr, consts, inputs, shapes)
            value, grads = out[: value_tree.num_leaves], out[value_tree.num_leaves :]
            return value_tree.unflatten(x.value for x in value), [
                _slices(grad, name) if chosen else grad.value
                for grad, name, chosen in zip(grads, leaves.names, sparse, strict=True)
            ]

        value, grads = run(traced.consts, weights)
        return value, jax.tree.map(_or_no_gradient, leaves.replace(grads), is_leaf=paths.is_leaf)

    return value_and_grad


def _call_purely(fun: Callable[..., Any], params: Any, args: Any, kwargs: Any) -> Any:
    """`nnx.value_and_grad` carries a model's changes out. Here they would be lost unseen."""
    before = paths.nnx_extras(params)
    out = fun(params, *args, **kwargs)
    if changed := [k for k, x in paths.nnx_extras(params).items() if x is not before.get(k)]:
        raise ValueError(
            f"fun changed {paths.preview(changed)} in place, which would be lost. Pass only the "
            "parameters from nnx.split(model, nnx.Param, ...), and return the rest with has_aux."
        )
    return out


def _slices(gradient: cotangents.Node, name: str) -> Any:
    try:
        if not np.ndim(gradient.value):
            raise cotangents.NotSparseError("it is a scalar")
        return cotangents.as_slices(gradient)
    except cotangents.NotSparseError as cause:
        raise ValueError(
            f"The gradient of {name!r} cannot be sparse: {cause}. Use the leaf only for "
            "lookups outside any loop (decay belongs in the optimizer), or leave it out of "
            "the mask to get a dense gradient."
        ) from None


def _or_no_gradient(x: Any) -> Any:
    if is_float(x):
        return x
    is_array = isinstance(x, jax.Array | np.ndarray)
    return np.zeros(x.shape, jax.dtypes.float0) if is_array else None
