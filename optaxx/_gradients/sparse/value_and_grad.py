"""Sparse gradients from an unchanged model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.core
import numpy as np

from optaxx._dtypes import is_float
from optaxx._gradients import interpreter
from optaxx._gradients.interpreter import Node, NotSparseError
from optaxx._gradients.sparse import cotangents, ordering, replay
from optaxx._gradients.sparse.lookups import TableShapes
from optaxx._tables.indexed_slices import IndexedSlices, Leaf
from optaxx._trees import flax_boxes, masks, paths
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask

Params = TypeVar("Params")
Rest = ParamSpec("Rest")
Value = TypeVar("Value")


def sparse_value_and_grad(
    fun: Callable[Concatenate[Params, Rest], Value], mask: Mask, *, has_aux: bool = False
) -> Callable[Concatenate[Params, Rest], tuple[Value, Params]]:
    """Like `jax.value_and_grad`, giving `IndexedSlices` for the masked leaves.

    No table-sized gradient is ever built, and `to_dense()` equals what `jax.grad` gives.
    A masked leaf may be looked up any number of times, by row or by column: with
    `table[ids]`, `jnp.take`, a constant slice, `embedding_bag` or an embedding layer; under
    `vmap`, `jit`, `scan`, `shard_map` or `jax.checkpoint`; and after a cast, a factor or a mask.
    In a stack of tables, a row is named by all the indices that the lookup used, as in
    `grid[level, ids]`, or by a `scan` or a `vmap` over the tables and an id.
    Call the result under `jit`, or it traces every time.

    Args:
        fun: A scalar function of the parameters, and of any further arguments.
        mask: The tables. Other floats get dense gradients, integer arrays float0, and
            leaves that are not arrays `None`.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is a tree of arrays.

    Returns:
        A function with the arguments of `fun`, which gives its value and its gradient.

    Raises:
        ValueError: When called, if a table has any other use, such as tied output weights,
            an L2 term or a lookup inside `cond`; or if `fun` changes an NNX model in place, as
            dropout does.

    Examples:
        >>> params = {"table": jnp.ones((1000, 8)), "scale": 2.0}
        >>> def loss(params, ids):
        ...     return params["scale"] * params["table"][ids].sum()
        >>> sparse_value_and_grad(loss, "table")(params, jnp.array([3, 7, 3]))[1]["table"]
        IndexedSlices(3 rows of float32[1000, 8])
    """
    mask = masks.check("mask", mask)

    def value_and_grad(
        params: Params, *args: Rest.args, **kwargs: Rest.kwargs
    ) -> tuple[Value, Params]:
        leaves = Leaves(flax_boxes.read_mutable(params))
        weights = leaves.arrays()
        sparse = leaves.selected(mask)
        shapes = {np.shape(w) for w, chosen in zip(weights, sparse, strict=True) if chosen}

        for name, weight in itertools.compress(zip(leaves.names, weights, strict=True), sparse):
            if any(map(jax.export.is_symbolic_dim, np.shape(weight))):
                raise ValueError(
                    f"A sparse gradient needs a static shape, but {name!r} has the symbolic shape "
                    f"{np.shape(weight)}. Only the batch may have symbolic sizes."
                )

        def loss(weights: list[jax.Array]) -> Value:
            return interpreter.call_purely(
                lambda p: fun(p, *args, **kwargs), leaves.replace(weights)
            )

        dense = jax.value_and_grad(loss, has_aux=has_aux)
        traced, (value_shape, _) = jax.make_jaxpr(dense, return_shape=True)(weights)
        value_tree = jax.tree.structure(value_shape)

        def run(weights: list[jax.Array]) -> tuple[Value, list[Leaf]]:
            inputs = [Node(w) for w in weights]
            out = replay.evaluate(
                traced.jaxpr, traced.consts, inputs, TableShapes(shapes, traced.jaxpr)
            )
            value = value_tree.unflatten(x.value for x in out[: value_tree.num_leaves])
            gradients = dict(zip(inputs, out[value_tree.num_leaves :], strict=True))
            tables = dict(itertools.compress(gradients.items(), sparse))
            reads = ordering.unordered_reads(out, tables)

            grads = []
            for name, (weight, gradient) in zip(leaves.names, gradients.items(), strict=True):
                if weight in tables:
                    grads.append(ordering.after_reads(reads[weight], _slices(gradient, name)))
                else:
                    grads.append(gradient.value)
            return value, grads

        value, grads = interpreter.without_dead_code(run, weights)
        return value, jax.tree.map(_or_no_gradient, leaves.replace(grads), is_leaf=paths.is_leaf)

    functools.update_wrapper(value_and_grad, fun)
    return value_and_grad


def _slices(gradient: Node, name: str) -> IndexedSlices:
    try:
        if not np.ndim(gradient.value):
            raise NotSparseError("it is a scalar")
        return cotangents.as_slices(gradient)
    except NotSparseError as cause:
        raise ValueError(
            f"The gradient of {name!r} cannot be sparse: {cause}. For a dense gradient, leave the "
            "leaf out of the mask."
        ) from None


def _or_no_gradient(x: object) -> object:
    if is_float(x):
        return x
    return np.zeros(x.shape, jax.dtypes.float0) if isinstance(x, jax.Array | np.ndarray) else None
