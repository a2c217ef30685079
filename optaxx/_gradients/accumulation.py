"""One step from several microbatches."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_integer
from optaxx._backends import meshes
from optaxx._backends.eager_cond import either
from optaxx._dtypes import like
from optaxx._precision.storage import formats
from optaxx._state import classes, search, steps
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import AccumulateState
from optaxx._state.description import describe
from optaxx._state.gathered import dense
from optaxx._state.hints import afresh
from optaxx._state.microbatches import Microbatch
from optaxx._state.skipped_step import Skip
from optaxx._state.traits import Holds
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.arithmetic import zeroed_if
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, addable, zeros
from optaxx._types import Tree


def accumulate(
    inner: optax.GradientTransformation, every: int | jax.Array
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once every few calls, on the weighted mean of their gradients.

    The other calls give zero updates, and do not run `inner`. The mean is kept in float32 or wider.
    `update` takes two more keywords:

    - `weight`: how much this microbatch counts, such as its number of tokens if its loss is a mean
      over them. One whose weight is not positive and finite takes its place in the window, and does
      nothing else: no guard looks at its gradient.
    - `flush`: whether to end the window now, as on the last batch of an epoch.

    Put it inside the guards. A microbatch that they skip is left out, and the window goes on, or
    with `flush`, ends without it. A gradient of `None` counts as zero, but a leaf that has nothing
    else in a whole window is left alone. A sparse gradient is added into a dense mean. To keep it
    sparse, use `microbatch_mean`.

    The guards treat microbatches so only if every rule with state is inside `accumulate`. Otherwise
    they judge each call as a step. A loss scale's `growth_interval` counts microbatches, and
    schedules count steps. `skip_spikes` inside `accumulate` judges whole windows.

    Args:
        inner: A whole optimizer, with any clip and master weights.
        every: The number of microbatches in a window.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `every` is below 1, `inner` holds another window, or a sparse gradient would
            reach `lazy` or a deferred optimizer as a dense one.

    Examples:
        >>> tx, w = accumulate(optaxx.sgd(1.0), 2), jnp.zeros(1)
        >>> updates, state = tx.update(jnp.array([1.0]), tx.init(w), w, weight=3)
        >>> print(updates, tx.update(jnp.array([5.0]), state, w, weight=1)[0])
        [0.] [-2.]
    """
    checked = as_inner("inner", inner)
    every = check_integer("every", every, at_least=1)

    def init(params: Tree) -> AccumulateState:
        state = AccumulateState(
            phase=jnp.zeros((), jnp.int32),
            count=jnp.zeros((), jnp.int32),
            total=jnp.zeros((), jnp.float32),
            mean=zeros(params),
            inner_state=formats.init_wide(checked.init, params),
        )
        return check_order(state)

    def update(
        updates: Tree, state: AccumulateState, params: Tree = None, **extra: object
    ) -> tuple[Tree, AccumulateState]:
        given = Leaves(updates, params)
        _refuse_to_densify(given, state.inner_state)
        grads = Leaves(_with_zeros(given.replace(given), state.mean), params)
        absent = set(grads.names).difference(given.names)
        skip = Skip.of(state)
        weight, flush = Microbatch.read(extra)

        means = []
        for old, gradient in zip(grads.of(state.mean), grads, strict=True):
            means.append(skip.keep(_next_mean(old, state.total, gradient, weight), old))
        total_weight = state.total + weight
        window_ends = flush | (state.phase + 1 >= every)
        takes_step = skip.keep(window_ends & (total_weight > 0), False)

        def step(means: list[jax.Array], old_state: Tree) -> tuple[list[jax.Array], Tree]:
            others = {key: x for key, x in extra.items() if key not in Microbatch._fields}
            out, new_state = checked.update(
                grads.replace(means), old_state, afresh(params), **others
            )

            moves = []
            is_idle = {}
            for name, mean, move in zip(grads.names, means, grads.of(out, "update"), strict=True):
                move = dense(move, mean).astype(mean.dtype)
                if name in absent:
                    is_idle[name] = meshes.count_true(mean.any()) == 0
                    move = zeroed_if(is_idle[name], move)
                moves.append(move)
            if is_idle:
                weights = Leaves(state.mean if params is None else params)
                new_state = _left_alone(is_idle, new_state, old_state, checked.init, weights)
            return moves, new_state

        def wait(means: list[jax.Array], old_state: Tree) -> tuple[list[jax.Array], Tree]:
            return means, old_state

        # When a window ends, the updates take the place of the means, and so need no buffers.
        means_or_moves, inner_state = either(takes_step, step, wait, means, state.inner_state)
        out = grads.replace(zeroed_if(~takes_step, x) for x in means_or_moves)

        count = jnp.where(takes_step, optax.safe_increment(state.count), state.count)
        skipped_inside = Skip(steps.Call(state.inner_state, inner_state).was_idle())
        new_state = AccumulateState(
            phase=jnp.where(window_ends, 0, state.phase + 1),
            count=skipped_inside.keep(count, state.count),
            total=jnp.where(window_ends, 0, total_weight),
            mean=grads.replace(means_or_moves, state.mean),
            inner_state=inner_state,
        )
        return addable(out), skip.handled(new_state, "mean", "inner_state")

    return transformation(init, update, "accumulate")


def _with_zeros(grads: Tree, means: Tree) -> Tree:
    """Returns the gradients with zeros for `None`, since the window may hold something there."""

    def filled(gradient: Tree, mean: Tree) -> Tree:
        return optax.tree.zeros_like(mean) if gradient is None else gradient

    return jax.tree.map(filled, grads, means, is_leaf=paths.is_leaf)


def _next_mean(mean: jax.Array, total: jax.Array, gradient: Leaf, weight: jax.Array) -> jax.Array:
    """Returns the weighted mean with one more gradient in it.

    A mean of 1 with a total weight of 3, and a gradient of 5 with a weight of 1, give 2. Whatever
    has a weight of 0 may hold anything, even NaN.
    """
    old = jnp.where(total > 0, mean, 0)
    new = jnp.where(weight > 0, dense(gradient, mean), 0)
    share = weight / jnp.where(total + weight > 0, total + weight, 1)
    return (old + like(share, mean) * (new - old)).astype(mean.dtype)


def _left_alone(
    is_idle: dict[str, jax.Array],
    new_state: Tree,
    old_state: Tree,
    init: Callable[[Tree], Tree],
    weights: Leaves,
) -> Tree:
    """Returns the new state, as if each leaf that is idle had had `None` for its gradient.

    Whether a leaf had a gradient earlier in the window is known only at run time. So it is always
    given one, and its state is put back here. A deferred optimizer's stamps go on, as for `None`.
    """
    flags = {weights.names.index(name): flag for name, flag in is_idle.items()}
    old = jax.tree.leaves(old_state)
    new, structure = jax.tree.flatten(new_state)
    for place, part in enumerate(describe(old_state, init, weights, only=flags)):
        if part.weight is not None and part.weight in flags and part.holds is not Holds.STAMPS:
            new[place] = jnp.where(flags[part.weight], old[place], new[place])
    return structure.unflatten(new)


def _refuse_to_densify(grads: Leaves, inner_state: Tree) -> None:
    tables = [name for name, g in zip(grads.names, grads, strict=True) if is_sparse(g)]
    if tables and search.find(inner_state, (classes.LazyState, *classes.DEFERRED)):
        raise ValueError(
            f"accumulate would make the gradient of {paths.preview(tables)} dense, so that lazy or "
            "a deferred optimizer would step every row. Use microbatch_mean, and update once."
        )
