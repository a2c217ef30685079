"""Rectified Adam."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_decay_rate, check_epsilon, check_number, check_optional, is_zero
from optaxx._dtypes import like, root
from optaxx._rules import moments
from optaxx._rules.elementwise import Formula, Step
from optaxx._state.classes import RAdamState
from optaxx._types import Scalar


def scale_by_radam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar | None = None,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """RAdam's direction. Chain it with a learning rate.

    ```
    R = 2/(1 - b2) - 1
    rho = R - 2*t*b2**t / (1 - b2**t)
    r = sqrt((rho - 4)*(rho - 2)*R / ((R - 4)*(R - 2)*rho))
    direction = m/(1 - b1**t) * r*sqrt(1 - b2**t) / (sqrt(v) + eps)   if rho > threshold
                m/(1 - b1**t)                                         otherwise
    ```

    `m` and `v` are Adam's. This is `torch.optim.RAdam`; optax adds `eps` after bias
    correction, and its float32 `rho` is far off when `b2` is near 1.

    Paper: Liu et al., [On the Variance of the Adaptive Learning Rate](https://arxiv.org/abs/1908.03265),
    2020.

    Args:
        b1: The first moment's rate, in [0, 1).
        b2: The second moment's rate, in [0, 1).
        eps: Added to the denominator.
        eps_root: Added to the second moment, under the root.
        threshold: The `rho` above which steps are adaptive; at least 4.
        nesterov: Whether the first moment looks one step ahead (Dozat, 2016).
        state_dtype: The moments' dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or is a half-precision array.

    Examples:
        >>> tx, g = scale_by_radam(), jnp.array([4.0, -8.0])
        >>> print(tx.update(g, tx.init(g))[0].round(4))
        [ 4. -8.]
    """
    b1 = check_decay_rate("b1", b1)
    b2 = check_decay_rate("b2", b2)
    eps = check_epsilon(eps)
    under_root = check_optional("eps_root", eps_root, 0)
    threshold = check_number("threshold", threshold, at_least=4)

    def formula_at(t: jax.Array) -> Formula:
        mean = moments.corrected_mean(b1, t, nesterov=nesterov)
        r = rectifier(b2, t, threshold)
        least = under_root * moments.bias(b2, t)

        def direction(step: Step) -> jax.Array:
            _, v = step.new
            if not is_zero(under_root):
                v += like(least, v)
            divisor = root(v) + like(eps, v)
            return mean(step) * jnp.where(r > 0, like(r, v) / divisor, 1)

        return direction

    return moments.adam_like(RAdamState, (b1, b2), formula_at, state_dtype)


def rectifier(b2: Scalar, t: jax.Array, threshold: Scalar) -> jax.Array:
    """Returns `r * sqrt(1 - b2**t)` once `rho` exceeds the threshold, and 0 before."""
    limit = 2 / (1 - b2) - 1
    y = -moments.log(b2) / 2
    # Early on, the textbook rho is a small difference of two large numbers. With
    # L(y) = coth(y) - 1/y, it equals L(y) + t*(1 - L(t*y)), which is not.
    early = t * y < 0.1
    small = jnp.where(early, y, 0)
    rho = jnp.where(
        early,
        _langevin(small) + t * (1 - _langevin(t * small)),
        limit - 2 * t * jnp.exp(-2 * t * y) / moments.bias(b2, t),
    )
    on = rho > threshold
    rho = jnp.where(on, rho, 5)
    limit = jnp.where(on, limit, 5)
    squared = (rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho
    return jnp.where(on, jnp.sqrt(squared * moments.bias(b2, t)), 0)


def _langevin(y: jax.Array) -> jax.Array:
    """Returns `coth(y) - 1/y` by its series, to float64 accuracy below 0.1."""
    z = y * y
    return y * (1 / 3 - z * (1 / 45 - z * (2 / 945 - z * (1 / 4725 - z * 2 / 93555))))
