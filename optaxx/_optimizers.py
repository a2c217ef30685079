"""Whole optimizers: chains of rules, with no arithmetic of their own."""

import jax
import optax
from jax.typing import DTypeLike

from optaxx._foundations import checks, masks
from optaxx._foundations.masks import Mask
from optaxx._foundations.types import Scalar
from optaxx._rules.adagrad import scale_by_adagrad
from optaxx._rules.adam import scale_by_adam
from optaxx._rules.adamax import scale_by_adamax
from optaxx._rules.decay import add_decay
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.momentum import scale_by_momentum
from optaxx._rules.radam import scale_by_radam
from optaxx._rules.stateless import scale
from optaxx._rules.trust_ratio import scale_by_trust_ratio


def adamax(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_placement: str = "decay",
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adamax, by default as PaddlePaddle computes it. See `scale_by_adamax`.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        eps_placement: `"decay"`, `"gradient"` (as in optax) or `"denominator"`.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adamax(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-0.5  0.5]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adamax(b1, b2, eps, eps_placement=eps_placement, state_dtype=state_dtype)
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    bias_correction: bool = True,
    eps_placement: str = "after_correction",
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam, or AdamW when given `weight_decay`. See `scale_by_adam`.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        bias_correction: Whether to divide the moments by `1 - b**t`.
        eps_placement: `"after_correction"`, or `"before_correction"` as in PyTorch's `SparseAdam`.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adam(0.5, weight_decay=0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.25  1.5 ]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adam(
        b1,
        b2,
        eps,
        bias_correction=bias_correction,
        eps_placement=eps_placement,
        state_dtype=state_dtype,
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def radam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rectified Adam, as PyTorch computes it. See `scale_by_radam`.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = radam(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.5  2. ]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_radam(b1, b2, eps, state_dtype=state_dtype)
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_placement: str = "root",
    row_wise: bool = False,
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad, by default as optax computes it. See `scale_by_adagrad`.

    Without decay, a sparse gradient gives a sparse update. For PyTorch's and FBGEMM's numbers,
    pass `initial_accumulator_value=0`, their `eps`, and `eps_placement="denominator"`.

    Args:
        learning_rate: A rate or a schedule.
        initial_accumulator_value: The sum of squares at the start.
        eps: Keeps the denominator above zero.
        eps_placement: `"root"` or `"denominator"`.
        row_wise: Keep one sum for each row of a matrix, as FBGEMM does.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = adagrad(0.5, row_wise=True), jnp.zeros((1000, 8))
        >>> g = optaxx.IndexedSlices([3], jnp.ones((1, 8)), w.shape)
        >>> tx.update(g, tx.init(w), w)[0]
        IndexedSlices(1 rows of float32[1000, 8])
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adagrad(
        initial_accumulator_value,
        eps,
        eps_placement=eps_placement,
        row_wise=row_wise,
        state_dtype=state_dtype,
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def lamb(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    *,
    max_weight_norm: Scalar | None = None,
    adapt_mask: Mask = None,
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """LAMB: Adam's direction and its decay, scaled by `scale_by_trust_ratio`.

    PaddlePaddle adapts only the leaves that decay; for that, give `adapt_mask` the same
    value as `mask`.

    Args:
        learning_rate: A rate or a schedule.
        b1: The first moment's rate.
        b2: The second moment's rate.
        eps: Keeps the denominator above zero.
        max_weight_norm: A cap on the trust ratio's numerator.
        adapt_mask: The leaves that get a trust ratio; all by default.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = lamb(0.5), jnp.array([0.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-0.  2.]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adam(b1, b2, eps, state_dtype=state_dtype)
    adapt_mask = masks.check("adapt_mask", adapt_mask)
    trust = scale_by_trust_ratio(max_weight_norm=max_weight_norm, mask=adapt_mask)
    return optax.chain(before, rule, after, trust, scale_by_learning_rate(learning_rate))


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar | None = None,
    *,
    nesterov: bool = False,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with `scale_by_momentum` if asked.

    Without momentum and decay, a sparse gradient gives a sparse update.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate, or `None` for no velocity.
        nesterov: Whether to look one step ahead. It needs `momentum`.
        dampening: The share of each gradient that is left out. It needs `momentum`.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = sgd(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.5  2. ]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    if momentum is not None:
        rule = scale_by_momentum(
            momentum, nesterov=nesterov, dampening=dampening, state_dtype=state_dtype
        )
    elif nesterov or (not isinstance(dampening, jax.Array) and dampening):
        raise ValueError("nesterov and dampening need a momentum, got momentum=None.")
    else:
        rule = optax.identity()
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))


def sparse_momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    rescale_grad: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    l2_decay: Scalar = 0.0,
    l1_decay: Scalar = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """PaddlePaddle's `sparse_momentum` op: momentum on a gradient given by rows.

    ```
    G = rescale_grad * (the slices, summed by id) + l2_decay*weights
    v = momentum*v + G
    ```

    Only the gradient is sparse: idle rows coast and decay, at the cost of a pass over the
    table. Inside `lazy` they stand still instead.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate.
        nesterov: Whether to look one step ahead.
        rescale_grad: Multiplies the gradient, and not the decay.
        weight_decay: Decoupled decay, which follows the learning rate.
        l2_decay: L2 regularisation, added to the gradient.
        l1_decay: L1 regularisation, added to the gradient.
        mask: The leaves that decay; all by default.
        state_dtype: The state's dtype. bfloat16 and int8 are rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, w = sparse_momentum(0.5), jnp.array([3.0, -4.0])
        >>> g = optaxx.IndexedSlices([1, 1], [1.0, 2.0], w.shape)
        >>> print(tx.update(g, tx.init(w), w)[0])
        [-0.  -1.5]
    """
    before, after = _decays(weight_decay, l2_decay, l1_decay, mask)
    rescale = scale(checks.number("rescale_grad", rescale_grad, at_least=0))
    rule = scale_by_momentum(momentum, nesterov=nesterov, state_dtype=state_dtype)
    return optax.chain(rescale, before, rule, after, scale_by_learning_rate(learning_rate))


def _decays(
    weight_decay: Scalar, l2_decay: Scalar, l1_decay: Scalar, mask: Mask
) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """The links before and after a rule. Zero or not, so states keep one shape."""
    l2 = checks.number("l2_decay", l2_decay, at_least=0)
    l1 = checks.number("l1_decay", l1_decay, at_least=0)
    decoupled = checks.number("weight_decay", weight_decay, at_least=0)
    return add_decay(l2, l1, mask=mask), add_decay(decoupled, mask=mask)
