"""A train step that never holds the whole gradient.

It traces the ordinary step, and runs the equations of that program in another order. So its result
is the ordinary one for any chain, and it needs to know nothing about the links.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate

import jax
import optax

from optaxx._arguments import check_boolean, check_number
from optaxx._state import search
from optaxx._state.host_memory import is_on_host, on_device
from optaxx._state.traits import Does
from optaxx._state.wrapping import as_inner
from optaxx._steps.backward import listed_layers, passes, planning, program, refusals
from optaxx._steps.calling import Params, Rest, Value, as_step
from optaxx._steps.ordinary import Loss, Outcome, Step
from optaxx._trees import masks
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree


def step_in_backward(
    fun: Callable[Concatenate[Params, Rest], Value],
    tx: optax.GradientTransformation,
    *,
    sparse: Mask = None,
    max_norm: Scalar | None = None,
    has_aux: bool = False,
) -> Callable[Concatenate[Params, Tree, Rest], tuple[Params, Tree, Value, jax.Array]]:
    """Like `train_step`, but updates each layer as soon as the backward pass has its gradient.

    The result and the state are the same, but the whole gradient is never held. Call the step under
    `jit`, with the parameters and the state donated. If the chain has a guard or a global clip, the
    backward pass runs twice: once for the norm, and once for the step.

    The layers may be in a Python list, or be stacked for a scan. For stacked layers, put the rule
    inside `per_layer`. Around that may stand `train_only`, the guards, a clip by global norm,
    `scale_on_plateau`, and any other link that works entry by entry. State of `per_layer` that is
    in host memory is brought to the device one layer at a time.

    Args:
        fun: A scalar function of the parameters, and of any further arguments.
        tx: The whole optimizer.
        sparse: The tables, which must be outside the stacks.
        max_norm: For a chain with no guard. It clips the gradient to this global norm first, and
            skips a step whose norm is not finite, without adding to the state.
        has_aux: Whether `fun` returns `(value, aux)`, where `aux` is a tree of arrays.

    Returns:
        A function like that of `train_step`.

    Raises:
        ValueError: When the step is traced, if the model or a link needs a stack's whole gradient
            at once. The message says what to write instead.

    Examples:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (w * x, None), x, params["layers"])[0]
        >>> tx, w = optaxx.per_layer(optax.sgd(0.1), "layers"), {"layers": jnp.array([3.0, 4.0])}
        >>> w, state, value, norm = jax.jit(step_in_backward(loss, tx))(w, tx.init(w), 1.0)
        >>> print(w["layers"], value, norm)
        [2.6 3.7] 12.0 5.0
    """
    if max_norm is not None:
        max_norm = check_number("max_norm", max_norm, above=0, below=None)
    sparse = masks.check("sparse", sparse)
    step = Step(as_inner("tx", tx), sparse, check_boolean("has_aux", has_aux), max_norm)

    def run(loss: Loss, weights: Tree, state: Tree) -> Outcome:
        _check_chain(state, has_max_norm=max_norm is not None)
        traced = program.trace(step, loss, weights, on_device(state))
        if not any(map(program.is_layer_map, traced.jaxpr.eqns)):
            return traced.outcome(listed_layers.run(traced))

        given = jax.tree.leaves((weights, state))
        hosted = {var: x for var, x in zip(traced.old, given, strict=True) if is_on_host(x)}
        return traced.outcome(passes.run(traced, planning.plan(traced), hosted))

    return as_step(fun, run)


def _check_chain(state: Tree, *, has_max_norm: bool) -> None:
    for link, _ in search.find(state):
        does = search.traits_of(link).does
        name = type(link).__name__
        if does & Does.WINDOW:
            raise ValueError(
                f"{name} keeps a whole gradient. Leave it out. {refusals.MICROBATCHES}"
            )
        if does & Does.GATES:
            raise ValueError(
                f"{name} runs the links inside it in a cond, which needs the whole gradient. To "
                "skip steps that are not finite, use optaxx.skip_nonfinite."
            )
        if has_max_norm and does & (Does.SKIPS | Does.SCALES_LOSS):
            raise ValueError(
                f"max_norm would hide the gradient from {name}. Leave max_norm out, and put "
                "optaxx.clip_by_global_norm first inside that guard."
            )
