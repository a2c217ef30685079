"""Lookahead over ordinary parameter trees."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_integer, check_number
from optaxx._dtypes import distance, like, widen
from optaxx._precision.storage.precise_weights import wide_copy
from optaxx._precision.storage.rounded_updates import rounded_again
from optaxx._state import classes, search
from optaxx._state.checks import link_order
from optaxx._state.checks.order_check import check_order
from optaxx._state.gathered import dense
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._trees import paths
from optaxx._trees.leaves import Leaves, per_weight
from optaxx._types import Scalar, Tree


def lookahead(
    fast_optimizer: optax.GradientTransformation | optax.MultiSteps,
    sync_period: int | jax.Array = 5,
    slow_step_size: Scalar = 0.5,
    reset_state: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Every few steps, keeps only a share of the distance just travelled.

    ```
    slow += slow_step_size * (weights - slow);  weights = slow
    ```

    Unlike `optax.lookahead`, it leaves the parameters a plain
    tree. Each period starts from the weights as they are, so loading them after `init` is
    safe. It assumes that its updates are applied unchanged: put it inside
    `master_weights`, `optax.MultiSteps` and the overflow check. A sync can move any row, so
    sparse updates come out dense.

    It reads and writes every row on every step, so with a large table, use `param_groups` to give
    it the dense leaves alone.

    Paper: Zhang et al., [Lookahead Optimizer](https://arxiv.org/abs/1907.08610), 2019.

    Args:
        fast_optimizer: A whole optimizer, learning rate included.
        sync_period: The steps between syncs.
        slow_step_size: The share that is kept, in [0, 1].
        reset_state: Whether `fast_optimizer` starts afresh after each sync, with its step counts.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `fast_optimizer` holds an overflow check,
            master weights or a deferred optimizer.

    Examples:
        >>> tx, w = lookahead(optax.sgd(1.0), 1, 0.25), jnp.zeros(2)
        >>> print(tx.update(jnp.array([4.0, -8.0]), tx.init(w), w)[0])
        [-1.  2.]
    """
    checked = as_inner("fast_optimizer", fast_optimizer)
    period = check_integer("sync_period", sync_period, at_least=1)
    alpha = check_number("slow_step_size", slow_step_size, at_least=0, at_most=1)

    def init(params: Tree) -> classes.LookaheadState:
        phase = jnp.zeros((), jnp.int32)
        slow = per_weight(wide_copy, params)
        return check_order(classes.LookaheadState(phase, slow, checked.init(params)))

    def update(
        updates: Tree, state: classes.LookaheadState, params: Tree = None, **extra: object
    ) -> tuple[Tree, classes.LookaheadState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        steps = Leaves(out, params)
        skip = Skip.of(state)
        period_starts = state.phase == 0
        syncs = state.phase + 1 >= period
        weights = steps.weights("lookahead")
        pruning = search.find(inner_state, classes.PruneState)
        masks = [paths.named(found.state.pruned) for found in pruning]

        slows = []
        moves = []
        for name, step, weight, old in zip(
            steps.names, steps, weights, steps.of(state.slow), strict=True
        ):
            # The slow weights are copied on the step after a sync, when the weights equal them.
            # Written at the sync itself, they would make XLA store the step for two readers.
            weight = widen(weight)
            slow = skip.keep(jnp.where(period_starts, weight, old).astype(old.dtype), old)
            slows.append(slow)

            kept = like(jnp.where(syncs, alpha, 1.0), slow)
            for pruned in masks:  # These weights stay where `prune` sends them.
                kept = jnp.where(pruned.get(name, False), 1, kept)
            # At a sync, this takes the weight to `slow + alpha * (weight + step - slow)`.
            moves.append(kept * dense(step, old) + (1 - kept) * distance(slow, weight))

        if reset_state:
            if pruning:
                raise ValueError("reset_state would forget what is pruned. Put prune outside.")
            inner_state = Skip(syncs).undo(inner_state, checked.init(params))
        new_state = classes.LookaheadState(
            phase=jnp.where(syncs, 0, state.phase + 1),
            slow=steps.replace(slows, state.slow),
            inner_state=inner_state,
        )
        out = rounded_again(steps.replace(moves), params, state.inner_state, "lookahead")
        link_order.note_final("lookahead", Leaves(out))
        return out, skip.handled(new_state, "slow")

    return transformation(init, update, "lookahead")
