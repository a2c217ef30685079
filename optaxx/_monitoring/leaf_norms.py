"""The norms of each leaf, for finding where a run goes wrong."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from optaxx._backends import scheduling
from optaxx._dtypes import distance, finite_part, root, widen
from optaxx._precision.storage import precise_weights
from optaxx._state import search
from optaxx._state.base import check_state
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import LeafNormsState, LossScaleState, StaticScaleState
from optaxx._state.microbatches import has_gradient
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.arithmetic import coalesced, in_order, map_values
from optaxx._tables.indexed_slices import Leaf, is_sparse, rows_of
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves, as_dict, by_path
from optaxx._types import ByPath, Tree

_FIELDS = LeafNormsState._fields[:-1]


def track_leaf_norms(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Records each leaf's gradient, update and weight norms. Read them with `leaf_norms`.

    Put it outside the overflow check, so that it also sees skipped steps. It changes no update.
    It reads every weight on every step, even those of a table whose update is sparse.

    Args:
        inner: The whole optimizer.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `update` gets no parameters.

    Examples:
        >>> tx, w = track_leaf_norms(optaxx.sgd(0.5)), {"kernel": jnp.array([3.0, 4.0])}
        >>> print(leaf_norms(tx.update(w, tx.init(w), w)[1])["update_norm"]["kernel"])
        2.5
    """
    checked = as_inner("inner", inner)

    def init(params: Tree) -> LeafNormsState:
        names = Leaves(params).names

        def zeros(dtype: type) -> ByPath:
            return by_path({name: jnp.zeros((), dtype) for name in names})

        state = LeafNormsState(
            grad_norm=zeros(jnp.float32),
            update_norm=zeros(jnp.float32),
            weight_norm=zeros(jnp.float32),
            overflowed=zeros(bool),
            inner_state=checked.init(params),
        )
        return check_order(state)

    def update(
        updates: Tree, state: LeafNormsState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LeafNormsState]:
        grads = Leaves(updates, params)
        out, inner_state = checked.update(updates, state.inner_state, params, **extra)
        scales = search.find(state.inner_state, (LossScaleState, StaticScaleState))
        scale = scales[0].state.loss_scale if scales else 1
        is_judged = has_gradient(state.inner_state, extra)
        grad_norms = [
            jnp.where(is_judged, x / scale, 0) for x in _norms(list(map(coalesced, grads)))
        ]

        moves = Leaves(out, params)
        weights = moves.weights("track_leaf_norms")
        update_norms = _norms(list(map(_change, moves, weights)))
        weight_norms = _norms(list(map(finite_part, weights)))

        # The flags stay as they are until the next step on which any leaf overflows.
        overflowed = [~jnp.isfinite(x) for x in grad_norms]
        any_overflowed = jnp.array(overflowed).any()
        old_flags = as_dict(state.overflowed)
        for i, name in enumerate(grads.names):
            overflowed[i] = jnp.where(any_overflowed, overflowed[i], old_flags[name])

        def recorded(old: ByPath, leaves: Leaves, new: list[jax.Array]) -> ByPath:
            return by_path(as_dict(old) | dict(zip(leaves.names, new, strict=True)))

        new_state = LeafNormsState(
            grad_norm=recorded(state.grad_norm, grads, grad_norms),
            update_norm=recorded(state.update_norm, moves, update_norms),
            weight_norm=recorded(state.weight_norm, moves, weight_norms),
            overflowed=recorded(state.overflowed, grads, overflowed),
            inner_state=inner_state,
        )
        return moves.replace(map(_after, update_norms, weight_norms, moves)), new_state

    return transformation(init, update, "track_leaf_norms")


def leaf_norms(opt_state: Tree) -> dict[str, dict[str, jax.Array]]:
    """What `track_leaf_norms` has recorded.

    | Key | For each leaf, by path |
    |---|---|
    | `grad_norm` | The norm of the last gradient, unscaled |
    | `update_norm` | The norm of the last change to the stored weight, after its rounding |
    | `weight_norm` | The norm of the weight before that change |
    | `overflowed` | Whether its gradient was not finite, on the last step on which any was not |

    Args:
        opt_state: The state of the whole optimizer.

    Returns:
        Those four dictionaries of scalars.

    Raises:
        ValueError: If the optimizer does not track them.

    Examples:
        >>> tx, w = track_leaf_norms(optaxx.skip_nonfinite(optaxx.adam())), {"a": 1.0, "b": 1.0}
        >>> _, state = tx.update({"a": 1.0, "b": jnp.inf}, tx.init(w), w)
        >>> [name for name, bad in leaf_norms(state)["overflowed"].items() if bad]
        ['b']
    """
    check_state(opt_state)
    found = search.find(opt_state, LeafNormsState)
    if not found:
        raise ValueError("opt_state has no norms. Wrap the optimizer in track_leaf_norms.")
    recorded = {field: {} for field in _FIELDS}
    for state, _ in found:
        for field in _FIELDS:
            recorded[field] |= as_dict(getattr(state, field))
    return recorded


def _norms(leaves: list[Leaf] | list[jax.Array]) -> list[jax.Array]:
    return [root(x).astype(jnp.float32) for x in norms.sums_of_squares(leaves)]


def _after(update_norm: jax.Array, weight_norm: jax.Array, move: Leaf) -> Leaf:
    """Unless a move waits for the norms that read its weight, XLA copies the weight for them."""
    never = (update_norm < 0) | (weight_norm < 0)
    if is_sparse(move):
        return map_values(lambda values: scheduling.after(never, values), move)
    return scheduling.after(never, move)


def _change(step: Leaf, weight: jax.Array) -> jax.Array:
    """Returns what `apply_updates` will do to the weights that a step reaches."""
    weight = jnp.asarray(weight)
    if is_sparse(step):
        merged = in_order(step)
        step = merged.values
        weight = rows_of(merged).take(weight)
    return distance(precise_weights.rounded_like(widen(weight) + step, weight), weight)
