"""Adam and its relatives."""

from __future__ import annotations

import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_optional
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.adamax import scale_by_adamax
from optaxx._rules.decay import decays
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.radam import scale_by_radam
from optaxx._trees.masks import Mask
from optaxx._types import Scalar


def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    eps_placement: str = "denominator",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam, or AdamW when given `weight_decay`. See `scale_by_adam`.

    Paper: Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_root: Added to the second moment, under the root.
        mu_dtype: The first moment's dtype, if it is not `state_dtype`.
        nesterov: Whether the first moment looks one step ahead (Dozat, 2016).
        bias_correction: Whether to divide the moments by `1 - b**t`.
        eps_placement: `"denominator"`, or `"before_correction"` as in PyTorch's `SparseAdam`.
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adam(0.5, weight_decay=0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.25  1.5 ]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adam(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        bias_correction=bias_correction,
        eps_placement=eps_placement,
        state_dtype=state_dtype,
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW, with optax's arguments and defaults.

    It is `adam` with a default decay, and has the same state.

    Paper: Loshchilov and Hutter, [Decoupled Weight Decay](https://arxiv.org/abs/1711.05101), 2019.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_root: Added to the second moment, under the root.
        mu_dtype: The first moment's dtype, if it is not `state_dtype`.
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        mask: The leaves that decay; all by default.
        nesterov: Whether the first moment looks one step ahead (Dozat, 2016).
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adamw(0.5, weight_decay=0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.25  1.5 ]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adam(
        b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, state_dtype=state_dtype
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def adamax(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_placement: str = "moment",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adamax, by default as PaddlePaddle computes it. See `scale_by_adamax`.

    So it differs from `optax.adamax` where gradients are small. For optax's result, pass
    `eps_placement="gradient"`.

    Paper: Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015, section 7.1.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_placement: `"moment"`, `"gradient"` (as in optax) or `"denominator"`.
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adamax(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-0.5  0.5]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adamax(b1, b2, eps, eps_placement=eps_placement, state_dtype=state_dtype)
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def radam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar | None = None,
    threshold: Scalar | None = None,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rectified Adam, as PyTorch computes it. See `scale_by_radam`.

    Paper: Liu et al., [On the Variance of the Adaptive Learning Rate](https://arxiv.org/abs/1908.03265),
    2020.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_root: Added to the second moment, under the root.
        threshold: How settled the second moment must be for adaptive steps; 5 by default.
        nesterov: Whether the first moment looks one step ahead (Dozat, 2016).
        weight_decay: Decoupled decay, which follows the learning rate. It may be a schedule.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = radam(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.5  2. ]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    threshold = check_optional("threshold", threshold, 5)
    rule = scale_by_radam(
        b1, b2, eps, eps_root, threshold, nesterov=nesterov, state_dtype=state_dtype
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))
