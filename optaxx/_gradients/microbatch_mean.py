"""The mean of a function over microbatches, in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optaxx._backends import meshes
from optaxx._dtypes import is_float, wide_dtype, widen
from optaxx._state.microbatches import valid_weights
from optaxx._tables.arithmetic import scaled, without_ids, zeroed_if
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees.leaves import Leaves
from optaxx._types import T, Tree

Batch = TypeVar("Batch")
_Leaves = dict[int, Tree]


def microbatch_mean(
    fun: Callable[[Batch], T], batches: Batch, weights: ArrayLike | None = None
) -> T:
    """The weighted mean of `fun` over microbatches, taken one at a time. Slices stay sparse.

    Dense leaves are summed in place, in float32 or wider. The `IndexedSlices` of all the
    microbatches are kept side by side, which stands for their sum. A gradient that is unreduced
    over explicit mesh axes stays so, and can be reduced once afterwards.

    Args:
        fun: From one microbatch to a tree, such as a loss and its gradients.
        batches: A tree of arrays whose first axis counts the microbatches.
        weights: How much each counts; equally by default. One whose weight is not positive and
            finite adds nothing.

    Returns:
        A tree like the result of `fun`. A leaf that is not a float is that of the last microbatch.

    Raises:
        ValueError: If there is not one weight for each microbatch.

    Examples:
        >>> grad = optaxx.sparse_value_and_grad(lambda table, ids: table[ids].mean(), True)
        >>> _, mean = microbatch_mean(lambda ids: grad(jnp.ones(3), ids), jnp.array([[0], [2]]))
        >>> print(mean.to_dense())
        [0.5 0.  0.5]
    """
    count = min((len(x) for x in jax.tree.leaves(batches)), default=0)
    if not count:
        raise ValueError("batches must hold at least one microbatch.")
    shares = valid_weights("weights", jnp.ones(count) if weights is None else weights, (count,))
    shares = jnp.where(jnp.isinf(shares.sum()), shares / 2.0**32, shares)
    shares /= jnp.where(shares.any(), shares.sum(), 1)

    fun = jax.jit(fun)  # So that it is traced once.
    shapes = jax.eval_shape(fun, jax.tree.map(lambda x: x[0], batches))
    leaves, structure = jax.tree.flatten(shapes, is_leaf=is_sparse)

    # By the place of its leaf, each dense result is in the carry, and each sparse one is stacked.
    def step(sums: _Leaves, item: tuple[Batch, jax.Array]) -> tuple[_Leaves, _Leaves]:
        batch, share = item
        results = Leaves(structure.flatten_up_to(fun(batch)))
        terms = results.replace(_share_of(x, share) for x in results)
        new_sums = {}
        slices = {}
        for place, term in enumerate(terms):
            if is_sparse(term):
                slices[place] = term
            elif is_float(term):
                new_sums[place] = widen(sums[place]) + widen(term)
            else:
                new_sums[place] = term
        return new_sums, slices

    start = {place: _zeros_like(x) for place, x in enumerate(leaves) if not is_sparse(x)}
    sums, stacks = jax.lax.scan(step, start, (batches, shares))
    means = sums | stacks
    return structure.unflatten(means[place] for place in range(len(leaves)))


def _share_of(x: Leaf, share: jax.Array) -> Leaf:
    """Returns `x` times its share. A share of 0 gives zeros, whatever NaNs `x` has."""
    if is_sparse(x):  # Then it lists no row either, which `lazy` would step.
        return zeroed_if(share == 0, without_ids(scaled(x, share), share == 0))
    return meshes.on_partial_sums(
        lambda x, share: zeroed_if(share == 0, scaled(x, share)), x, share
    )


def _zeros_like(x: jax.ShapeDtypeStruct) -> Tree:
    if x.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, x.dtype)
    return jnp.zeros_like(x, wide_dtype(x))
