"""Float32 master copies of half-precision weights."""

from typing import Any

import jax
import optax

from optaxx._foundations import checks, rows
from optaxx._foundations.copies import refreshed, wide_copy
from optaxx._foundations.dtypes import is_half, widen
from optaxx._foundations.guard import Guard
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.slices import is_sparse, map_values
from optaxx._foundations.states import MasterState


def master_weights(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Trains float32 copies of the half-precision leaves (Micikevicius et al., 2018).

    A step smaller than half a weight's last digit is otherwise lost. `inner` sees float32
    weights and gradients, and the updates take each weight to its rounded copy, so no link
    may change them afterwards. Wider leaves get no copy.

    A weight that no longer equals its rounded copy was changed from outside, say by
    loading it after `init`. It is kept, and the copy restarts from it.

    Args:
        inner: A whole optimizer, learning rate included.

    Raises:
        ValueError: If `update` gets no parameters.

    Examples:
        >>> tx, w = master_weights(optaxx.sgd(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(16):
        ...     updates, state = tx.update(jnp.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [0.984375]
    """
    checked = checks.transformation("inner", inner)

    def init(params: optax.Params) -> MasterState:
        master = per_weight(lambda p: wide_copy(p) if is_half(p) else None, params)
        wide = jax.tree.map(lambda p: widen(p) if is_half(p) else p, params)
        return MasterState(master, checked.init(wide))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads, guard = Leaves(updates, params), Guard.of(extra)
        weights = grads.weights("master_weights")
        masters = grads.aligned(state.master)
        for i, (master, weight) in enumerate(zip(masters, weights, strict=True)):
            if master is None and is_half(weight):
                raise ValueError(
                    f"{grads.names[i]!r} is {weight.dtype} now, but was wider at init, "
                    "so it has no master copy. Cast the weights before init."
                )
        current = [
            weight if master is None else refreshed(master, weight)
            for master, weight in zip(masters, weights, strict=True)
        ]
        out, inner_state = checked.update(
            grads.replace(map_values(widen, g) for g in grads),
            state.inner_state,
            grads.replace(current, params),
            **extra,
        )
        steps = grads.of(out)
        for i, master in enumerate(masters):
            if master is not None:
                steps[i], masters[i] = _follow(steps[i], master, weights[i], guard)
        master = grads.replace(masters, state.master)
        return grads.replace(steps, out), MasterState(master, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _follow(step: Any, master: jax.Array, weight: Any, guard: Guard) -> tuple[Any, Any]:
    """Moves the copy by `step`. Returns the weight's update, and the new copy."""
    if not is_sparse(step):
        # A skipped step refreshes too, as the next would. That frees the old buffer early.
        current = refreshed(master, weight)
        moved = guard.unless_skipped(current + step, current).astype(master.dtype)
        master = guard.vouch(master, moved)
        return master - widen(weight), master
    step = step.coalesce()
    ids, axis = step.indices, step.axis
    weight = rows.take(weight, ids, axis)
    moved = refreshed(rows.take(master, ids, axis), weight) + step.values
    master = guard.hold_rows(master, ids, moved, axis)
    return step._holding(rows.take(master, ids, axis) - widen(weight)), master
