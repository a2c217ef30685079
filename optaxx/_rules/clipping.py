"""Gradient clipping. Put it first in a chain, inside any loss scale."""

from __future__ import annotations

import itertools
import operator

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_number
from optaxx._dtypes import like, root, widen
from optaxx._state import hints
from optaxx._state.checks import link_order
from optaxx._state.classes import ClipState
from optaxx._state.wrapping import stateless, transformation
from optaxx._tables.arithmetic import coalesced, map_values, scaled
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import masks, norms, stacked_layers
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree


def clip_by_global_norm(
    max_norm: Scalar, *, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Scales the leaves together to a norm of at most `max_norm`.

    Unlike optax's, the norm is taken in float32 or wider, sparse leaves stay sparse, and
    `metrics` shows the whole gradient's norm before clipping.

    Paper: Pascanu et al., [Training Recurrent Networks](https://arxiv.org/abs/1211.5063), 2013.

    Args:
        max_norm: A positive limit. To turn clipping off, leave this out of the chain.
        mask: The leaves to clip; the others do not count towards `max_norm`.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `max_norm` is not positive.

    Examples:
        >>> tx, g = clip_by_global_norm(1.0), jnp.full(4, 200.0, jnp.float16)
        >>> print(tx.update(g, tx.init(g))[0])
        [0.5 0.5 0.5 0.5]
    """
    max_norm = check_number("max_norm", max_norm, above=0, below=None)
    mask = masks.check("mask", mask)

    def init(params: Tree) -> ClipState:
        masks.select("mask", mask, params)
        return ClipState(jnp.zeros((), jnp.float32))

    def update(
        updates: Tree, state: ClipState, params: Tree = None, **extra: object
    ) -> tuple[Tree, ClipState]:
        leaves = Leaves(updates, params)
        grads = [coalesced(g) for g in leaves]
        clipped = list(map(operator.and_, leaves.selected(mask), leaves.are_gradients))
        link_order.check_change("clip_by_global_norm", leaves, clipped)
        squares = hints.sums_of_squares(grads)
        norm = norms.norm(list(itertools.compress(squares, leaves.are_gradients)))
        clipped_norm = (
            norm if mask is None else norms.norm(list(itertools.compress(squares, clipped)))
        )
        factor = clip_factor(clipped_norm, max_norm)
        out = []
        for g, is_clipped in zip(grads, clipped, strict=True):
            out.append(scaled(g, factor if is_clipped else 1))
        return leaves.replace(out), ClipState(norm.astype(jnp.float32))

    return transformation(init, update, "clip_by_global_norm")


def clip_by_norm(
    max_norm: Scalar, *, stacked: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf on its own to a norm of at most `max_norm`.

    Args:
        max_norm: A positive limit.
        stacked: The leaves whose first axis counts layers. Each layer is clipped on its own.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `max_norm` is not positive.

    Examples:
        >>> tx, g = clip_by_norm(1.0), [jnp.array([0.0, 4.0]), jnp.array([0.5])]
        >>> print(*tx.update(g, tx.init(g))[0])
        [0. 1.] [0.5]
    """
    max_norm = check_number("max_norm", max_norm, above=0, below=None)

    def apply(leaves: Leaves) -> list[Leaf]:
        link_order.check_change("clip_by_norm", leaves)
        grads = [coalesced(g) for g in leaves]
        by_layer = stacked_layers.selected(leaves, stacked)
        whole = [g for g, is_stacked in zip(grads, by_layer, strict=True) if not is_stacked]
        whole_squares = iter(hints.sums_of_squares(whole))
        out = []
        for g, is_stacked in zip(grads, by_layer, strict=True):
            square = stacked_layers.sums_of_squares(g) if is_stacked else next(whole_squares)
            out.append(stacked_layers.times(g, clip_factor(root(square), max_norm)))
        return leaves.only_gradients(out)

    return stateless("clip_by_norm", apply, stacked=masks.check("stacked", stacked))


def clip_by_value(low: Scalar, high: Scalar) -> optax.GradientTransformationExtraArgs:
    """Clamps every entry to `[low, high]`.

    A sparse leaf stays sparse when the bounds are Python numbers around 0. Otherwise its
    idle rows might change too, and it becomes dense.

    Args:
        low: The lower bound.
        high: The upper bound.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If `low` exceeds `high`.

    Examples:
        >>> tx, g = clip_by_value(-1.0, 2.0), jnp.array([-3.0, 0.5, 3.0])
        >>> print(tx.update(g, tx.init(g))[0])
        [-1.   0.5  2. ]
    """
    low = check_number("low", low)
    high = check_number("high", high, below=None)
    known = not isinstance(low, jax.Array) and not isinstance(high, jax.Array)
    if known and low > high:
        raise ValueError(f"low must be at most high, got low={low} and high={high}.")

    def clip(g: Leaf) -> Leaf:
        if is_sparse(g) and not (known and low <= 0 <= high):
            g = map_values(widen, g).to_dense()
        return map_values(lambda x: x.clip(like(low, x), like(high, x)), coalesced(g))

    def apply(leaves: Leaves) -> list[Leaf]:
        link_order.check_change("clip_by_value", leaves)
        return leaves.only_gradients(map(clip, leaves))

    return stateless("clip_by_value", apply)


def clip_factor(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    within = norm <= max_norm
    # One scalar to multiply by fuses into the next rule; a select of two arrays does not.
    return jnp.where(within, 1, max_norm / jnp.where(within, 1, norm))
