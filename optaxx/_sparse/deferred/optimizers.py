"""Dense optimizers' results, from steps that read and write only the batch's rows."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_decay_rate, check_epsilon, check_precise, check_schedule
from optaxx._dtypes import abs_square, finite_part, like, root
from optaxx._rules import moments
from optaxx._sparse.deferred import backlog, deferral
from optaxx._sparse.deferred.backlog import (
    NO_ADAM_STEPS,
    NO_MOMENTUM_STEPS,
    AdamEntry,
    Change,
    Moments,
)
from optaxx._state.classes import DeferredAdamState, DeferredState
from optaxx._state.wrapping import transformation
from optaxx._trees import masks
from optaxx._trees.leaves import Leaves, as_dict, by_path, zeros
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree


def deferred_momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    stacked: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Dense momentum's result, putting off the steps of a row until a batch needs that row.

    ```
    G = g + l2_decay*weights
    v = momentum*v + G
    weights -= learning_rate*v             Nesterov: learning_rate*(G + momentum*v)
    ```

    Call `catch_up` on the batch's ids before the forward pass, and on everything before reading the
    weights. A jitted step that leaves out the first call raises. A row that the call misses still
    gets all its steps, but its gradient was taken at old weights, which `metrics` counts as
    `stale_rows`.

    Leaves with a dense gradient, or one by columns, get ordinary momentum. This must be the
    last transformation in its chain.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate, in [0, 1].
        nesterov: Whether to look one step ahead.
        l2_decay: L2 regularisation, of every leaf. It may be a schedule.
        stacked: The leaves whose first axis counts tables. Without it their result is the same,
            but a step reads and writes whole tables.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `update` gets no parameters.

    Examples:
        >>> tx, w = deferred_momentum(1.0, 0.5), jnp.zeros(3)
        >>> state = tx.init(w)
        >>> for row in (2, 0):
        ...     updates, state = tx.update(optaxx.IndexedSlices([row], [1.0], w.shape), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w, optaxx.catch_up(w, state)[0])
        [-1.  0. -1.] [-1.   0.  -1.5]
    """
    schedule = check_schedule("learning_rate", learning_rate)
    momentum = check_precise("momentum", momentum, at_least=0, at_most=1)
    decay_at = check_schedule("l2_decay", l2_decay)
    stacked = masks.check("stacked", stacked)

    def init(params: Tree) -> DeferredState:
        shared = deferral.start(Leaves(params), stacked, schedule, NO_MOMENTUM_STEPS)
        return DeferredState(trace=zeros(params), **shared._asdict())

    def update(
        updates: Tree, state: DeferredState, params: Tree = None, **extra: object
    ) -> tuple[Tree, DeferredState]:
        grads = Leaves(updates, params)
        rate = schedule(state.rate_state.count)

        def rule(_: int, w: jax.Array, old: Moments, g: Scalar = 0) -> Change:
            (v,) = old
            g = g + like(decay_at(state.rate_state.count), v) * finite_part(w)
            v = like(momentum, v) * v + g
            return -like(rate, v) * (g + like(momentum, v) * v if nesterov else v), (v,)

        weights = grads.weights("deferred_momentum")
        ring = backlog.advance_momentum(state.ring, functools.partial(rule, 0))
        return deferral.step(rule, grads, weights, state, rate, ring, NO_MOMENTUM_STEPS)

    return transformation(init, update, "deferred_momentum")


def deferred_adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    stacked: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Dense AdamW's result, putting off the steps of a row until a batch needs that row.

    Use it with `catch_up`, as `deferred_momentum` is used. The missed steps of a row are summed
    in closed form. That is exact where the gradients are far above `eps` or far below it, and a
    close interpolation between.

    Leaves with a dense gradient, or one by columns, get ordinary AdamW. This must be the last
    transformation in its chain.

    Over 5,000 steps in float64, the largest difference from `optax.adamw` was 2e-5 of the largest
    movement with the default betas, and 8e-4 with `b2=0.95`. It grows as `b2` nears `b1**2`, to
    about 1e-2 when both are 0.95.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate, in [0, 1).
        b2: The second moment's rate, above `b1**2` and below 1.
        eps: Added to the denominator.
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        mask: The leaves that decay; all by default.
        stacked: The leaves whose first axis counts tables. Without it their result is the same,
            but a step reads and writes whole tables.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `update` gets no parameters.

    Examples:
        >>> tx, w = deferred_adam(0.1), jnp.zeros(3)
        >>> state = tx.init(w)
        >>> for row in (2, 0):
        ...     updates, state = tx.update(optaxx.IndexedSlices([row], [1.0], w.shape), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(f"{w[2]:.3f}, then {optaxx.catch_up(w, state)[0][2]:.3f}")
        -0.100, then -0.167
    """
    schedule = check_schedule("learning_rate", learning_rate)
    betas = b1, b2 = check_decay_rate("b1", b1), check_decay_rate("b2", b2)
    if not isinstance(b1, jax.Array) and not isinstance(b2, jax.Array) and b1**2 >= b2:
        raise ValueError(
            f"b2 must be above b1**2, or an idle row's steps grow. Got b1={b1} and b2={b2}."
        )
    eps = check_epsilon(eps)
    mask = masks.check("mask", mask)
    decay_at = check_schedule("weight_decay", weight_decay)
    stacked = masks.check("stacked", stacked)

    def flags(leaves: Leaves) -> dict[str, jax.Array]:
        pairs = zip(leaves.names, leaves.selected(mask), strict=True)
        return {name: jnp.array(chosen, jnp.int32) for name, chosen in pairs}

    def init(params: Tree) -> DeferredAdamState:
        leaves = Leaves(params)
        shared = deferral.start(leaves, stacked, schedule, NO_ADAM_STEPS)
        return DeferredAdamState(
            count=jnp.zeros((), jnp.int32),
            mu=zeros(params),
            nu=jax.tree.map(jnp.real, zeros(params)),
            betas=jnp.array(betas, jnp.float32),
            eps=jnp.array(eps, shared.ring.dtype),
            decays=by_path(flags(leaves)),
            **shared._asdict(),
        )

    def update(
        updates: Tree, state: DeferredAdamState, params: Tree = None, **extra: object
    ) -> tuple[Tree, DeferredAdamState]:
        grads = Leaves(updates, params)
        rate = schedule(state.rate_state.count)
        weights = grads.weights("deferred_adam")
        decays = grads.selected(mask)
        count = optax.safe_increment(state.count)
        decay = decay_at(state.count)
        biases = tuple(moments.bias(b, count.astype(float)) for b in betas)

        def rule(i: int, w: jax.Array, old: Moments, g: jax.Array) -> Change:
            m = moments.average(old[0], g, b1)
            v = moments.average(abs(old[1]), abs_square(g), b2)  # As in `moments.adam_like`.
            corrected_m = m * like(1 / biases[0], v)
            direction = corrected_m / (root(v * like(1 / biases[1], v)) + like(eps, v))
            if decays[i]:
                direction += like(decay, v) * finite_part(w)
            return -like(rate, v) * direction, (m, v)

        without_and_with_decay = jnp.array([[0, decay]], state.ring.dtype)
        ring = AdamEntry(*jnp.unstack(state.ring, axis=-1))
        ring = ring.advanced(rate, without_and_with_decay, betas, biases)
        out, new = deferral.step(
            rule, grads, weights, state, rate, jnp.stack(ring, axis=-1), NO_ADAM_STEPS
        )
        return out, new._replace(
            count=count,
            betas=jnp.array(betas, jnp.float32),
            eps=jnp.array(eps, state.eps.dtype),
            decays=as_dict(state.decays) | flags(grads) or state.decays,
        )

    return transformation(init, update, "deferred_adam")
