"""LAMB."""

from __future__ import annotations

import optax
from jax.typing import DTypeLike

from optaxx._rules.adam import scale_by_adam
from optaxx._rules.decay import decays
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.trust_ratio import scale_by_trust_ratio
from optaxx._trees import masks
from optaxx._trees.masks import Mask
from optaxx._types import Scalar


def lamb(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    max_weight_norm: Scalar | None = None,
    adapt_mask: Mask = None,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    stacked: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """LAMB: Adam's direction and its decay, scaled by `scale_by_trust_ratio`.

    PaddlePaddle adapts only the leaves that decay; for that, give `adapt_mask` the same
    value as `mask`.

    Paper: You et al., [Large Batch Optimization](https://arxiv.org/abs/1904.00962), 2020.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_root: Added to the second moment, under the root.
        max_weight_norm: A cap on the trust ratio's numerator.
        adapt_mask: The leaves that get a trust ratio; all by default.
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        stacked: The leaves whose first axis counts layers. Each layer gets its own ratio.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = lamb(0.5), jnp.array([0.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-0.  2.]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adam(b1, b2, eps, eps_root, state_dtype=state_dtype)
    adapt_mask = masks.check("adapt_mask", adapt_mask)
    trust = scale_by_trust_ratio(max_weight_norm=max_weight_norm, mask=adapt_mask, stacked=stacked)
    return optax.chain(before, rule, after, trust, scale_by_learning_rate(learning_rate))
