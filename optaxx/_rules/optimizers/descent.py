"""Gradient descent, with momentum or with Adagrad's sums."""

from __future__ import annotations

import jax
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_number
from optaxx._precision.storage import formats
from optaxx._rules.adagrad import scale_by_adagrad
from optaxx._rules.decay import decays
from optaxx._rules.learning_rate import scale_by_learning_rate
from optaxx._rules.momentum import scale_by_momentum
from optaxx._state.wrapping import scale
from optaxx._trees.masks import Mask
from optaxx._types import Scalar


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with `scale_by_momentum` if asked.

    Without momentum and decay, a sparse gradient gives a sparse update.

    Paper: Sutskever et al.,
    [Initialization and Momentum](https://proceedings.mlr.press/v28/sutskever13.html), 2013.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate, or `None` for no velocity.
        nesterov: Whether to look one step ahead. It needs `momentum`.
        accumulator_dtype: Optax's name for `state_dtype`.
        dampening: The share of each gradient that is left out. It needs `momentum`.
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
        >>> tx, w = sgd(0.5), jnp.array([3.0, -4.0])
        >>> print(tx.update(w, tx.init(w), w)[0])
        [-1.5  2. ]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    if accumulator_dtype is not None:
        if state_dtype is not None:
            raise ValueError("accumulator_dtype and state_dtype are one setting. Pass only one.")
        state_dtype = formats.requested(accumulator_dtype, "accumulator_dtype").dtype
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
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """PaddlePaddle's `sparse_momentum` op: momentum on a gradient given by rows.

    ```
    G = rescale_grad * (the slices, summed by id) + l2_decay*weights
    v = momentum*v + G
    ```

    Only the gradient is sparse. Rows outside the batch keep moving under their momentum, and decay,
    so each step reads and writes the whole table. Inside `lazy` they stand still instead.

    Paper: Sutskever et al.,
    [Initialization and Momentum](https://proceedings.mlr.press/v28/sutskever13.html), 2013.

    Args:
        learning_rate: A rate or a schedule.
        momentum: The velocity's rate.
        nesterov: Whether to look one step ahead.
        rescale_grad: Multiplies the gradient, and not the decay.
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
        >>> tx, w = sparse_momentum(0.5), jnp.array([3.0, -4.0])
        >>> g = optaxx.IndexedSlices([1, 1], [1.0, 2.0], w.shape)
        >>> print(tx.update(g, tx.init(w), w)[0])
        [-0.  -1.5]
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rescale = scale(check_number("rescale_grad", rescale_grad, at_least=0))
    rule = scale_by_momentum(momentum, nesterov=nesterov, state_dtype=state_dtype)
    return optax.chain(rescale, before, rule, after, scale_by_learning_rate(learning_rate))


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_placement: str = "moment",
    row_wise: bool = False,
    stacked: Mask = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    l2_decay: optax.ScalarOrSchedule = 0.0,
    l1_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad, by default as optax computes it. See `scale_by_adagrad`.

    Without decay, a sparse gradient gives a sparse update. For PyTorch's and FBGEMM's numbers,
    pass `initial_accumulator_value=0`, their `eps`, and `eps_placement="denominator"`.

    FBGEMM decays only the rows in the batch, which needs `lazy`. Its mode `L2` is `l2_decay`, and
    `DECOUPLE` is `weight_decay`. On a CPU, FBGEMM 1.8 ignores the decay.

    Paper: Duchi et al., [Adaptive Subgradient Methods](https://jmlr.org/papers/v12/duchi11a.html),
    2011.

    Args:
        learning_rate: A rate or a schedule.
        initial_accumulator_value: The sum of squares at the start.
        eps: Keeps the denominator above zero.
        eps_placement: `"moment"`, which is under the root, or `"denominator"`.
        row_wise: Keep one sum for each row of a matrix, as FBGEMM does.
        stacked: The leaves whose first axis counts tables. With `row_wise`, each row of each of
            those tables has its own sum.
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
        >>> tx, w = adagrad(0.5, row_wise=True), jnp.zeros((1000, 8))
        >>> g = optaxx.IndexedSlices([3], jnp.ones((1, 8)), w.shape)
        >>> tx.update(g, tx.init(w), w)[0]
        IndexedSlices(1 rows of float32[1000, 8])
    """
    before, after = decays(weight_decay, l2_decay, l1_decay, mask)
    rule = scale_by_adagrad(
        initial_accumulator_value,
        eps,
        eps_placement=eps_placement,
        row_wise=row_wise,
        stacked=stacked,
        state_dtype=state_dtype,
    )
    return optax.chain(before, rule, after, scale_by_learning_rate(learning_rate))
