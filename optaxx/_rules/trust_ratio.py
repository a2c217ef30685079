"""LAMB's trust ratio."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_number, check_optional
from optaxx._backends import cpu, scheduling
from optaxx._dtypes import root
from optaxx._state.checks import link_order
from optaxx._state.classes import TrustRatioState
from optaxx._state.wrapping import transformation
from optaxx._tables import gather_scatter
from optaxx._tables.arithmetic import coalesced, scaled
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import masks, norms, stacked_layers
from optaxx._trees.leaves import Leaves, as_dict, by_path
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree


def scale_by_trust_ratio(
    min_norm: Scalar | None = None,
    trust_coefficient: Scalar | None = None,
    eps: Scalar | None = None,
    *,
    max_weight_norm: Scalar | None = None,
    mask: Mask = None,
    stacked: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives each leaf's direction the norm of its weights.

    ```
    direction *= min(norm(weights), max_weight_norm) / norm(direction)
    ```

    The ratio is 1 where either norm is 0, or a weight is infinite. Put it after the rule and
    any decoupled decay, and before the learning rate. Unlike optax's, its norms do not
    overflow in float16, and `trust_ratios` reads the ratios of the last step.

    Paper: You et al., [Large Batch Optimization](https://arxiv.org/abs/1904.00962), 2020.

    Args:
        min_norm: A floor under both norms.
        trust_coefficient: Multiplies the ratio.
        eps: Added to the denominator.
        max_weight_norm: A cap on the numerator, as in PopART.
        mask: The leaves to adapt; all by default.
        stacked: The leaves whose first axis counts layers. Each layer gets its own ratio.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or `update` gets no parameters, or this comes
            after our learning rate.

    Examples:
        >>> tx, w = scale_by_trust_ratio(), jnp.array([3.0, 4.0])
        >>> print(tx.update(jnp.array([0.0, 0.5]), tx.init(w), w)[0])
        [0. 5.]
    """
    cap = max_weight_norm
    if cap is not None:
        cap = check_number("max_weight_norm", cap, above=0, below=None)
    mask = masks.check("mask", mask)
    stacked = masks.check("stacked", stacked)
    floor = check_optional("min_norm", min_norm, 0)
    eps = check_optional("eps", eps, 0)
    coefficient = check_optional("trust_coefficient", trust_coefficient, 1)

    def ratio_of(weight_square: jax.Array, direction_square: jax.Array) -> jax.Array:
        top = jnp.maximum(root(weight_square), floor)
        bottom = jnp.maximum(root(direction_square), floor)
        if cap is not None:
            top = jnp.minimum(top, cap)
        is_one = (top == 0) | (bottom == 0) | jnp.isinf(top)
        return jnp.where(is_one, 1, coefficient * top) / jnp.where(is_one, 1, bottom + eps)

    def init(params: Tree) -> TrustRatioState:
        leaves = Leaves(params)
        adapted = leaves.selected(mask)
        by_layer = stacked_layers.selected(leaves, stacked)
        ratios = {}
        for i, (name, weight) in enumerate(zip(leaves.names, leaves.arrays(), strict=True)):
            if adapted[i] and by_layer[i]:
                ratios[name] = gather_scatter.counters(weight).astype(jnp.float32) + 1
            elif adapted[i]:
                ratios[name] = jnp.ones((), jnp.float32)
        return TrustRatioState(by_path(ratios))

    def update(
        updates: Tree, state: TrustRatioState, params: Tree = None, **extra: object
    ) -> tuple[Tree, TrustRatioState]:
        leaves = Leaves(updates, params)
        weights = leaves.weights("scale_by_trust_ratio")
        out = [scaled(coalesced(x), 1) for x in leaves]
        adapted = leaves.selected(mask)
        link_order.check_rule("scale_by_trust_ratio", leaves, adapted)
        chosen = [i for i, flag in enumerate(adapted) if flag]
        if not chosen:
            return leaves.replace(out), state
        by_layer = stacked_layers.selected(leaves, stacked)
        large = {}
        for i in chosen:
            direction = out[i]
            if not by_layer[i] and not is_sparse(direction) and direction.size >= cpu.SMALL:
                large[i] = direction
        in_turn = cpu.on_one_cpu(_measure_in_turn, _measure, list(large.values()))
        measured = dict(zip(large, in_turn, strict=True))

        whole = [i for i in chosen if not by_layer[i]]
        squares = norms.sums_of_squares(weights[i] for i in whole)
        weight_squares = dict(zip(whole, squares, strict=True))

        ratios = as_dict(state.trust_ratios)
        for i in chosen:
            if by_layer[i]:
                weight_squares[i] = stacked_layers.sums_of_squares(weights[i])
                measured[i] = out[i], stacked_layers.sums_of_squares(out[i])
            elif i not in measured:
                (measured[i],) = _measure([out[i]])
            direction, direction_square = measured[i]
            ratio = ratio_of(weight_squares[i], direction_square)
            out[i] = stacked_layers.times(direction, ratio)
            ratios[leaves.names[i]] = ratio.astype(jnp.float32)
        return leaves.replace(out), TrustRatioState(ratios)

    return transformation(init, update, "scale_by_trust_ratio")


def _measure(directions: Sequence[Leaf]) -> list[tuple[Leaf, jax.Array]]:
    """Returns each direction with its squared norm."""
    return list(zip(directions, norms.sums_of_squares(directions), strict=True))


def _measure_in_turn(directions: list[jax.Array]) -> list[tuple[Leaf, jax.Array]]:
    """Like `_measure`, with one direction in memory at a time."""
    measured: list[tuple[Leaf, jax.Array]] = []
    for direction in directions:
        if measured:
            _, last_square = measured[-1]
            direction = scheduling.after(last_square < 0, direction, stored=True)
        measured += _measure([direction])
    return measured
