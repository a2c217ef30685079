"""Float32 master copies of half-precision weights."""

import jax
import optax

from optaxx._foundations import nesting, visits
from optaxx._foundations.copies import SOURCES, refreshed, wide_copy
from optaxx._foundations.dtypes import distance, is_half, widen
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.slices import Leaf, is_sparse, map_values
from optaxx._foundations.states import MasterState
from optaxx._foundations.transform import as_inner, transformation
from optaxx._foundations.types import Tree
from optaxx._foundations.verdict import Verdict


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
    checked = as_inner("inner", inner)

    def init(params: Tree) -> MasterState:
        master = per_weight(lambda p: wide_copy(p) if is_half(p) else None, params)
        wide = jax.tree.map(lambda p: widen(p) if is_half(p) else p, params)
        return nesting.check_order(MasterState(master, checked.init(wide)))

    def update(
        updates: Tree, state: MasterState, params: Tree = None, **extra: object
    ) -> tuple[Tree, MasterState]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        weights = grads.weights("master_weights")
        masters = grads.optional(state.master)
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
        tables = [
            (current[i], (master, weights[i]))
            for i, (g, master) in enumerate(zip(grads, masters, strict=True))
            if is_sparse(g) and master is not None
        ]
        with SOURCES.holding(tables):
            out, inner_state = checked.update(
                grads.replace(map_values(widen, g) for g in grads),
                state.inner_state,
                grads.replace(current, params),
                **extra,
            )
        steps: list[Leaf] = [*grads.of(out)]
        for i, master in enumerate(masters):
            if master is not None:
                steps[i], masters[i] = _follow(steps[i], master, weights[i], verdict)
        master = grads.replace(masters, state.master)
        return grads.replace(steps, out), verdict.vouch(MasterState(master, inner_state), "master")

    return transformation(init, update)


def _follow(
    step: Leaf, master: jax.Array, weight: jax.Array, verdict: Verdict
) -> tuple[Leaf, jax.Array]:
    """Moves the copy by `step`. Returns the weight's update, and the new copy."""
    if not is_sparse(step):
        # A skipped step refreshes too, as the next would. That frees the old buffer early.
        current = refreshed(master, weight)
        master = verdict.keep(current + step, current).astype(master.dtype)
        return distance(master, weight), master

    def on_rows(block: visits.Block, master: jax.Array) -> tuple[jax.Array, jax.Array]:
        at, old = block.rows, block.rows.take(weight)
        master = verdict.put(master, at, refreshed(at.take(master), old) + block.values)
        return distance(at.take(master), old), master

    return visits.visit(on_rows, step, master, master)
