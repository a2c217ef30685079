"""Lookahead over ordinary parameter trees."""

import jax
import jax.numpy as jnp
import optax

from optaxx._foundations import checks, nesting, paths, states
from optaxx._foundations.copies import wide_copy
from optaxx._foundations.dtypes import distance, like, widen
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.slices import dense
from optaxx._foundations.transform import as_inner, transformation
from optaxx._foundations.types import Scalar, Tree
from optaxx._foundations.verdict import Verdict


def lookahead(
    inner: optax.GradientTransformation | optax.MultiSteps | None = None,
    sync_period: int | jax.Array | None = None,
    slow_step_size: Scalar | None = None,
    reset_state: bool = False,
    *,
    period: int | jax.Array = 5,
    alpha: Scalar = 0.5,
    fast_optimizer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Every `period` steps, keeps only `alpha` of the distance just travelled.

    ```
    slow += alpha * (weights - slow);  weights = slow
    ```

    From Zhang et al., 2019. Unlike `optax.lookahead`, it leaves the parameters a plain
    tree. Each period starts from the weights as they are, so loading them after `init` is
    safe. It assumes that its updates are applied unchanged: put it inside
    `master_weights`, `optax.MultiSteps` and the overflow check. A sync can move any row, so
    sparse updates come out dense.

    Args:
        inner: A whole optimizer, learning rate included.
        sync_period: Optax's name for `period`, which it replaces.
        slow_step_size: Optax's name for `alpha`, which it replaces.
        reset_state: Whether `inner` starts afresh after each sync, with its step counts.
        period: The steps between syncs.
        alpha: In [0, 1].
        fast_optimizer: Optax's name for `inner`.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `inner` holds an overflow check or
            `deferred_momentum`.

    Examples:
        >>> tx, w = lookahead(optax.sgd(1.0), period=1, alpha=0.25), jnp.zeros(2)
        >>> print(tx.update(jnp.array([4.0, -8.0]), tx.init(w), w)[0])
        [-1.  2.]
    """
    if (given := inner or fast_optimizer) is None or (inner and fast_optimizer):
        raise TypeError("lookahead needs one optimizer, as inner or as fast_optimizer.")
    checked = as_inner("inner", given)
    period = period if sync_period is None else sync_period
    alpha = alpha if slow_step_size is None else slow_step_size
    period = checks.integer("period", period, at_least=1)
    alpha = checks.number("alpha", alpha, at_least=0, at_most=1)

    def init(params: Tree) -> states.LookaheadState:
        phase, slow = jnp.zeros((), jnp.int32), per_weight(wide_copy, params)
        return nesting.check_order(states.LookaheadState(phase, slow, checked.init(params)))

    def update(
        updates: Tree, state: states.LookaheadState, params: Tree = None, **extra: object
    ) -> tuple[Tree, states.LookaheadState]:
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        steps, verdict = Leaves(out, params), Verdict.of(state)
        first, sync = state.phase == 0, state.phase + 1 >= period
        weights, slows, moves = steps.weights("lookahead"), steps.of(state.slow), []
        pruning = [
            paths.named(f.state.pruned) for f in nesting.find(inner_state, states.PruneState)
        ]
        for i, (step, weight, old) in enumerate(zip(steps, weights, slows, strict=True)):
            step, weight = dense(step, old), widen(weight)
            # Not written at the sync, which would make XLA store the step for two readers.
            slow = slows[i] = verdict.keep(jnp.where(first, weight, old).astype(old.dtype), old)
            keep = like(jnp.where(sync, alpha, 1.0), slow)
            for pruned in pruning:  # These weights stay where `prune` sends them.
                keep = jnp.where(pruned.get(steps.names[i], False), 1, keep)
            moves.append(keep * step + (1 - keep) * distance(slow, weight))
        if reset_state:
            if pruning:
                raise ValueError("reset_state would forget what is pruned. Put prune outside.")
            inner_state = Verdict(sync).undo(inner_state, checked.init(params))
        phase = jnp.where(sync, 0, state.phase + 1)
        slow = steps.replace(slows, state.slow)
        new_state = states.LookaheadState(phase, slow, inner_state)
        return steps.replace(moves), verdict.vouch(new_state, "slow")

    return transformation(init, update)
