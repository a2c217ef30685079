"""One step from several microbatches."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_integer
from optaxx._dtypes import is_float, like, wide_dtype, widen
from optaxx._hints.derived_weights import afresh
from optaxx._hints.skipped_step import Skip
from optaxx._state import classes, search
from optaxx._state.classes import AccumulateState
from optaxx._state.order_check import check_order
from optaxx._state.wrapping import as_inner, transformation
from optaxx._storage import formats
from optaxx._structure.eager_cond import either
from optaxx._tables import gather_scatter
from optaxx._tables.indexed_slices import Leaf, dense, is_sparse, map_arrays, scaled, zeroed_if
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, addable, zeros
from optaxx._types import T, Tree

Batch = TypeVar("Batch")


def accumulate(
    inner: optax.GradientTransformation, every: int | jax.Array
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once every few calls, on the weighted mean of their gradients.

    The other calls give zero updates, and do not run `inner`. The mean is kept in float32 or wider.
    `update` takes two more keywords:

    - `weight`: how much this microbatch counts, such as its number of tokens if its loss is a mean
      over them. One whose weight is not positive adds nothing.
    - `flush`: whether to end the window now, as on the last batch of an epoch.

    Put it inside the overflow check. A microbatch that overflows is then left out, and the window
    goes on. A sparse gradient is added into a dense mean. To keep it sparse, use `microbatch_mean`.

    Args:
        inner: A whole optimizer, with any clip and master weights.
        every: The number of microbatches in a window.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `every` is below 1, or a sparse gradient would reach `lazy` or a deferred
            optimizer as a dense one.

    Examples:
        >>> tx, w = accumulate(optaxx.sgd(1.0), 2), jnp.zeros(1)
        >>> updates, state = tx.update(jnp.array([1.0]), tx.init(w), w, weight=3)
        >>> print(updates, tx.update(jnp.array([5.0]), state, w, weight=1)[0])
        [0.] [-2.]
    """
    checked, every = as_inner("inner", inner), check_integer("every", every, at_least=1)

    def init(params: Tree) -> AccumulateState:
        phase, count = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        inner_state, total = formats.init_wide(checked.init, params), jnp.zeros((), jnp.float32)
        return check_order(AccumulateState(phase, count, total, zeros(params), inner_state))

    def update(
        updates: Tree, state: AccumulateState, params: Tree = None, **extra: object
    ) -> tuple[Tree, AccumulateState]:
        weight = _weights("weight", extra.pop("weight", 1.0), ())
        flush = jnp.asarray(extra.pop("flush", False), bool)
        grads, skip = Leaves(updates, params), Skip.of(state)
        _refuse_to_densify(grads, state.inner_state)
        total, ends = state.total + weight, flush | (state.phase + 1 >= every)
        runs, share = ends & (total > 0), weight / jnp.where(total > 0, total, 1)
        runs = runs if skip.flag is None else runs & ~skip.flag

        def added(old: jax.Array, g: Leaf | None = None) -> jax.Array:
            mean = jnp.where(state.total > 0, old, 0)
            new = 0 if g is None else jnp.where(weight > 0, dense(g, old), 0)
            return skip.keep((mean + like(share, old) * (new - mean)).astype(old.dtype), old)

        def step(means: list[jax.Array], old: Tree) -> tuple[list[jax.Array], Tree]:
            out, new = checked.update(grads.replace(means), old, afresh(params), **extra)
            pairs = zip(grads.of(out), means, strict=True)
            return [dense(x, mean).astype(mean.dtype) for x, mean in pairs], new

        # The updates come out in the buffers of the means, so they need none of their own.
        means = list(map(added, grads.of(state.mean), grads))
        means, inner_state = either(runs, step, lambda *x: x, means, state.inner_state)
        absent = jax.tree.map(lambda old: jnp.where(ends, old, added(old)), state.mean)
        new_state = AccumulateState(
            phase=jnp.where(ends, 0, state.phase + 1),
            count=jnp.where(runs, optax.safe_increment(state.count), state.count),
            total=jnp.where(ends, 0, total),
            mean=grads.replace(means, absent),
            inner_state=inner_state,
        )
        out = addable(grads.replace(zeroed_if(~runs, x) for x in means))
        return out, skip.handled(new_state, "mean", "inner_state")

    return transformation(init, update)


def microbatch_mean(
    fun: Callable[[Batch], T], batches: Batch, weights: ArrayLike | None = None
) -> T:
    """The weighted mean of `fun` over microbatches, taken one at a time. Slices stay sparse.

    Dense leaves are summed in place, in float32 or wider. The `IndexedSlices` of all the
    microbatches are kept side by side, which stands for their sum.

    Args:
        fun: From one microbatch to a tree, such as a loss and its gradients.
        batches: A tree of arrays whose first axis counts the microbatches.
        weights: How much each counts; equally by default. One whose weight is not positive adds
            nothing.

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
    if not (count := min((len(x) for x in jax.tree.leaves(batches)), default=0)):
        raise ValueError("batches must hold at least one microbatch.")
    shares = _weights("weights", jnp.ones(count) if weights is None else weights, (count,))
    shares /= jnp.where(shares.any(), shares.sum(), 1)
    fun = jax.jit(fun)  # So that it is traced once.
    shapes = jax.eval_shape(fun, jax.tree.map(lambda x: x[0], batches))
    flat, structure = jax.tree.flatten(shapes, is_leaf=is_sparse)
    start = [None if is_sparse(x) else _zeros_like(x) for x in flat]

    def add(total: Tree, x: Tree) -> Tree:
        return widen(total) + widen(x) if is_float(x) else x

    def step(sums: list[Tree], item: tuple[Batch, jax.Array]) -> tuple[list[Tree], list[Tree]]:
        batch, share = item
        leaves = Leaves(structure.flatten_up_to(fun(batch)))
        terms = leaves.replace(_dropped_if(share == 0, scaled(x, share)) for x in leaves)
        pairs = list(zip(sums, terms, strict=True))
        sums = [None if is_sparse(x) else add(total, x) for total, x in pairs]
        return sums, [x if is_sparse(x) else None for _, x in pairs]

    sums, stacks = jax.lax.scan(step, start, (batches, shares))
    return structure.unflatten(x if y is None else y for x, y in zip(sums, stacks, strict=True))


def _dropped_if(condition: jax.Array, x: Leaf) -> Leaf:
    """Zeros in place of `x`. Slices then list no row, which `lazy` would step."""

    def drop(a: jax.Array) -> jax.Array:
        return jnp.where(condition, 0 if is_float(a) else gather_scatter.PADDING, a)

    return map_arrays(drop, x) if is_sparse(x) else drop(x)


def _zeros_like(x: jax.ShapeDtypeStruct) -> Tree:
    if x.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, x.dtype)
    return jnp.zeros_like(x, wide_dtype(x))


def _weights(name: str, value: object, shape: tuple[int, ...]) -> jax.Array:
    weights = jnp.asarray(value, jnp.float32)
    if weights.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {weights.shape}.")
    return jnp.where(weights > 0, weights, 0)


def _refuse_to_densify(grads: Leaves, inner_state: Tree) -> None:
    tables = [name for name, g in zip(grads.names, grads, strict=True) if is_sparse(g)]
    if tables and search.find(inner_state, (classes.LazyState, *classes.DEFERRED)):
        raise ValueError(
            f"accumulate would make the gradient of {paths.preview(tables)} dense, so that lazy or "
            "a deferred optimizer would step every row. Use microbatch_mean, and update once."
        )
