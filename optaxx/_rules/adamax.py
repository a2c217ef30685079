"""Adamax, with `eps` wherever another framework puts it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_choice, check_decay_rate, check_epsilon
from optaxx._dtypes import like
from optaxx._precision.storage.formats import Slot
from optaxx._rules import moments
from optaxx._rules.elementwise import Formula, Step, elementwise
from optaxx._state.classes import AdamaxState
from optaxx._types import Scalar


def scale_by_adamax(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_placement: str = "moment",
    bias_correction: bool = True,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adamax's direction. Chain it with a learning rate.

    ```
    m = b1*m + (1 - b1)*g
    direction = m/(1 - b1**t) / u

    "moment"       u = max(b2*u + eps, |g|)            PaddlePaddle
    "gradient"     u = max(b2*u, |g| + eps)            optax, PyTorch
    "denominator"  u = max(b2*u, |g|), then u + eps    DeBERTa, PopART
    ```

    Paper: Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015, section 7.1.

    Args:
        b1: The first moment's rate, in [0, 1).
        b2: The infinity norm's rate, in [0, 1).
        eps: Keeps the denominator above zero.
        eps_placement: One of the three above. They differ where gradients are near `eps`.
        bias_correction: Whether to divide by `1 - b1**t`. DeBERTa does not.
        state_dtype: The moments' dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or is a half-precision array.

    Examples:
        >>> tx, g = scale_by_adamax(eps=1.0), jnp.array([4.0, 0.5])
        >>> print(tx.update(g, tx.init(g))[0].round(4))
        [1.  0.5]
    """
    b1 = check_decay_rate("b1", b1)
    b2 = check_decay_rate("b2", b2)
    eps = check_epsilon(eps)
    chosen = check_choice("eps_placement", eps_placement, ("moment", "gradient", "denominator"))

    def add_eps(x: jax.Array, place: str) -> jax.Array:
        return x + like(eps, x) if place == chosen else x

    def next_nu(u: jax.Array, g: jax.Array) -> jax.Array:
        return jnp.maximum(add_eps(like(b2, u) * u, "moment"), add_eps(abs(g), "gradient"))

    def formula_at(t: jax.Array) -> Formula:
        c1 = 1 / moments.bias(b1, t) if bias_correction else 1.0

        def direction(step: Step) -> jax.Array:
            m, u = step.new
            return m * like(c1, m) / add_eps(u, "denominator")

        return direction

    return elementwise(
        AdamaxState,
        {"mu": moments.mean(b1), "nu": Slot(next_nu)},
        formula_at,
        state_dtype,
        settings=lambda: {"betas": jnp.array([b1, b2], jnp.float32)},
    )
