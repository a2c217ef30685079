"""Weight decay."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from optaxx._arguments import check_schedule, is_zero
from optaxx._dtypes import finite_part, widen
from optaxx._state import gathered
from optaxx._state.checks import link_order
from optaxx._state.classes import DecayState
from optaxx._state.wrapping import stateless, transformation
from optaxx._tables.arithmetic import map_values, scaled
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import masks
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree


def add_decay(
    l2: optax.ScalarOrSchedule = 0.0, l1: optax.ScalarOrSchedule = 0.0, *, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Adds `l2*weights + l1*sign(weights)`.

    Before a rule this is regularisation; between the rule and the learning rate it is
    decoupled decay. Decay reaches every row, so a sparse
    leaf that decays becomes dense: use `lazy` to decay only the touched rows.

    Paper: Loshchilov and Hutter, [Decoupled Weight Decay](https://arxiv.org/abs/1711.05101), 2019.

    Args:
        l2: The coefficient of the weights, or a schedule of the number of steps already taken.
        l1: The coefficient of their signs, or a schedule.
        mask: The leaves that decay; all by default.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If a coefficient is negative, or `update` gets no parameters, or this comes
            after our learning rate.

    Examples:
        >>> tx, w = add_decay(l2=0.5, l1=0.25), jnp.array([2.0, -4.0, 0.0])
        >>> print(tx.update(jnp.zeros(3), tx.init(w), w)[0])
        [ 1.25 -2.25  0.  ]
    """
    l2_at = check_schedule("l2", l2)
    l1_at = check_schedule("l1", l1)
    mask = masks.check("mask", mask)

    def apply(leaves: Leaves, count: jax.Array) -> list[Leaf]:
        out = [map_values(widen, x) for x in leaves]
        l2 = l2_at(count)
        l1 = l1_at(count)
        if is_zero(l2) and is_zero(l1):
            return out
        weights = leaves.weights("Decay")
        chosen = leaves.selected(mask)
        link_order.check_decay(leaves, chosen)
        for i, decays in enumerate(chosen):
            if decays:
                out[i] = _decayed(out[i], weights[i], l2, l1)
        return out

    def init(params: Tree) -> DecayState:
        masks.select("mask", mask, params)
        return DecayState(jnp.zeros((), jnp.int32))

    def update(
        updates: Tree, state: DecayState, params: Tree = None, **extra: object
    ) -> tuple[Tree, DecayState]:
        leaves = Leaves(updates, params)
        out = leaves.replace(apply(leaves, state.count))
        return out, DecayState(optax.safe_increment(state.count))

    if callable(l2) or callable(l1):
        return transformation(init, update, "add_decay")
    # Every optimizer has two of these, which should not show unless they act.
    name = "" if is_zero(l2) and is_zero(l1) else "add_decay"
    return stateless(name, lambda leaves: apply(leaves, jnp.zeros((), jnp.int32)), mask=mask)


def _decayed(x: Leaf, weight: jax.Array, l2: Scalar, l1: Scalar) -> Leaf:
    if not is_zero(l2):
        x = gathered.plus(x, scaled(finite_part(weight), l2))
    if not is_zero(l1):
        x = gathered.plus(x, scaled(jnp.sign(weight), l1))
    return x


def decays(
    weight_decay: optax.ScalarOrSchedule,
    l2_decay: optax.ScalarOrSchedule,
    l1_decay: optax.ScalarOrSchedule,
    mask: Mask,
) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """Returns the decay before a rule and after it.

    Both are there even if zero, so the state is too.
    """
    for name, x in (("weight_decay", weight_decay), ("l2_decay", l2_decay), ("l1_decay", l1_decay)):
        check_schedule(name, x)
    return add_decay(l2_decay, l1_decay, mask=mask), add_decay(weight_decay, mask=mask)
