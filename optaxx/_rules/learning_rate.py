"""The transformation that turns a direction into an update."""

from __future__ import annotations

import jax.numpy as jnp
import optax

from optaxx._arguments import check_schedule
from optaxx._precision.storage.rounded_updates import rounded
from optaxx._precision.storage.rounding_noise import CountAndRows
from optaxx._state.checks import link_order
from optaxx._state.classes import LearningRateState
from optaxx._state.wrapping import transformation
from optaxx._tables.arithmetic import scaled
from optaxx._trees.leaves import Leaves, addable
from optaxx._types import Tree


def scale_by_learning_rate(
    learning_rate: optax.ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Multiplies by minus the rate. It ends a chain.

    Unlike optax's, it keeps sparse updates sparse, and shows the rate in `metrics`. The float0
    gradient of an integer parameter becomes zeros, which `optax.apply_updates` can add.

    If `update` is given half-precision parameters, it rounds their steps as `stochastic_rounding`
    does. So small steps count on average, and no further state is needed.

    Args:
        learning_rate: A rate, or a schedule of the number of steps already taken. `None` changes
            nothing, not even the sign, as in optax.
        flip_sign: Whether to multiply by minus the rate, which descends, or by the rate.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If the rate is negative or not finite. In `update`, if the sign has been
            flipped by another rate of ours.

    Examples:
        >>> tx, g = scale_by_learning_rate(0.5), jnp.array([2.0, -4.0])
        >>> print(tx.update(g, tx.init(g))[0])
        [-1.  2.]
    """
    if learning_rate is None:
        return optax.with_extra_args_support(optax.identity())
    schedule = check_schedule("learning_rate", learning_rate)
    is_one = isinstance(learning_rate, int | float) and learning_rate == 1

    def init(params: Tree) -> LearningRateState:
        count = jnp.zeros((), jnp.int32)
        return LearningRateState(count, jnp.array(schedule(count), jnp.float32))

    def update(
        updates: Tree, state: LearningRateState, params: Tree = None, **extra: object
    ) -> tuple[Tree, LearningRateState]:
        leaves = Leaves(updates, params)
        link_order.check_rate("scale_by_learning_rate", leaves, flips_sign=flip_sign)
        count = CountAndRows.of(state.count)
        rate = schedule(count.count)
        factor = -rate if flip_sign else rate

        steps = []
        for direction in leaves:
            step = scaled(direction, factor)
            before = link_order.known(direction)
            made = link_order.Made(before.has_rate or not is_one, before.descends or flip_sign)
            link_order.note(step, made)
            steps.append(step)

        updates = rounded(leaves.replace(steps), params, count, factor)
        new_state = LearningRateState._make([count.next().as_field(), jnp.array(rate, jnp.float32)])
        return addable(updates), new_state

    return transformation(init, update, "scale_by_learning_rate")
