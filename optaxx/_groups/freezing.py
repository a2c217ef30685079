"""Training some of the weights, and leaving the rest alone."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from optaxx._dtypes import is_float, is_float8, wide_dtype
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import TrainOnlyState
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.indexed_slices import Leaf, is_sparse, only_ids, view_of
from optaxx._trees import masks, paths
from optaxx._trees.leaves import Leaves, addable
from optaxx._trees.masks import Mask
from optaxx._types import Tree


def train_only(
    inner: optax.GradientTransformation | optax.MultiSteps, mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """Trains the leaves that `mask` selects, and freezes the others. Put it outermost.

    `inner` never sees a frozen leaf. So that leaf has no state and no master copy, enters no norm
    and no overflow check, and stays as it is bit for bit. Its gradient is never read, so a jitted
    train step does not compute it. That gradient may also be `None`.

    Args:
        inner: The whole optimizer.
        mask: The leaves to train.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `init`, if the mask selects no leaf.

    Examples:
        >>> tx, w = train_only(optaxx.sgd(1.0), "lora"), {"base": 1.0, "lora": 1.0}
        >>> updates, _ = tx.update({"base": jnp.nan, "lora": 0.5}, tx.init(w), w)
        >>> print(*optax.apply_updates(w, updates).values())
        1.0 0.5
    """
    checked = as_inner("inner", inner)
    mask = masks.check("mask", mask)

    def frozen_in(tree: Tree) -> list[bool]:
        flat = jax.tree.leaves(tree, is_leaf=paths.is_leaf)
        trained = masks.select("mask", mask, tree)
        return [is_float(x) and not flag for x, flag in zip(flat, trained, strict=True)]

    def init(params: Tree) -> TrainOnlyState:
        shown = _without(frozen_in(params), params)
        names = Leaves(params).names
        if names and not Leaves(shown).names:
            raise ValueError(f"train_only's mask selects none of {paths.preview(names)}.")
        return check_order(TrainOnlyState(checked.init(shown)))

    def update(
        updates: Tree, state: TrainOnlyState, params: Tree = None, **extra: object
    ) -> tuple[Tree, TrainOnlyState]:
        Leaves(updates, params)  # Checks the trees, and names what does not fit.
        tree = updates if params is None else params
        frozen = frozen_in(tree)
        trained_params = None if params is None else _without(frozen, params)
        out, inner_state = checked.update(
            _without(frozen, updates), state.inner_state, trained_params, **extra
        )

        grads, structure = jax.tree.flatten(updates, is_leaf=paths.is_leaf)
        weights = structure.flatten_up_to(tree)
        moves = structure.flatten_up_to(out)
        for place, is_frozen in enumerate(frozen):
            if is_frozen:  # A dense gradient must not be read, or XLA would have to compute it.
                moves[place] = no_step(grads[place] if is_sparse(grads[place]) else weights[place])
        return addable(structure.unflatten(moves)), TrainOnlyState(inner_state)

    return transformation(init, update, "train_only")


def no_step(x: Leaf) -> Leaf:
    """Returns an update for a leaf like `x`.

    It is minus zero, which changes not even a zero's sign.
    """
    if is_sparse(x):
        return only_ids(jnp.zeros(0, jnp.int32), view_of(x), wide_dtype(x))
    return jnp.full_like(x, -0.0, x.dtype if is_float8(x) else wide_dtype(x))


def _without(frozen: list[bool], tree: Tree) -> Tree:
    pairs = zip(frozen, jax.tree.leaves(tree, is_leaf=paths.is_leaf), strict=True)
    return masks.as_tree([optax.MaskedNode() if still else x for still, x in pairs], tree)
