"""The right train step for any chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate

import jax
import optax

from optaxx._arguments import check_boolean
from optaxx._state.host_memory import on_device
from optaxx._state.wrapping import as_inner
from optaxx._steps.calling import Params, Rest, Value, as_step
from optaxx._steps.ordinary import Loss, Outcome, Step
from optaxx._trees import masks
from optaxx._trees.masks import Mask
from optaxx._types import Tree


def train_step(
    fun: Callable[Concatenate[Params, Rest], Value],
    tx: optax.GradientTransformation | optax.MultiSteps,
    *,
    sparse: Mask = None,
    has_aux: bool = False,
) -> Callable[Concatenate[Params, Tree, Rest], tuple[Params, Tree, Value, jax.Array]]:
    """Makes a whole train step from a plain loss, for you to `jit`.

    The step takes the gradient, calls `tx.update` and applies the updates. Where the chain needs
    it, it also scales the loss and catches up deferred rows. It passes the loss on as `value`, for
    links such as `optax.contrib.reduce_on_plateau`, and gives a line search what that needs.

    The parameters may be any tree, such as Linen's, NNX's or a whole Equinox model. Leaves that are
    not floats stay as they are. The state may be that of an `nnx.Optimizer`, or be in host memory.

    Args:
        fun: A scalar function of the parameters, and of any further arguments.
        tx: The whole optimizer, ours or stock optax's.
        sparse: The tables, which get their gradients as from `sparse_value_and_grad`.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is a tree of arrays.

    Returns:
        A function `step(params, opt_state, *args, **kwargs)`. It gives the new parameters, the new
        state, the result of `fun`, and the gradient's norm. Neither of the last two has the loss
        scale in it. The norm is that of the trained leaves, before any clip. Under `jit` it costs
        nothing unless you use it.

    Raises:
        TypeError: When the step is traced, if `fun` returns something else than `has_aux` says.

    Examples:
        >>> tx, w = optaxx.dynamic_loss_scale(optaxx.sgd(0.25)), jnp.array([3.0, 4.0])
        >>> step = jax.jit(train_step(lambda w, x: (w * x).sum(), tx))
        >>> w, state, value, norm = step(w, tx.init(w), jnp.array([0.0, 2.0]))
        >>> print(w, value, norm)
        [3.  3.5] 8.0 2.0
    """
    step = Step(
        as_inner("tx", tx), masks.check("sparse", sparse), check_boolean("has_aux", has_aux)
    )

    def run(loss: Loss, weights: Tree, state: Tree) -> Outcome:
        return step.apply(loss, step.gradient(loss, weights, on_device(state)))

    return as_step(fun, run)
