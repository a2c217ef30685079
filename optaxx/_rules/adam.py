"""Adam."""

from __future__ import annotations

import jax
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_choice, check_decay_rate, check_epsilon, check_optional, is_zero
from optaxx._dtypes import like, root
from optaxx._rules import moments
from optaxx._rules.elementwise import Formula, Step
from optaxx._state.classes import AdamState
from optaxx._types import Scalar


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar | None = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    eps_placement: str = "denominator",
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction. Chain it with a learning rate.

    ```
    m = b1*m + (1 - b1)*g
    v = b2*v + (1 - b2)*g**2
    direction = m/(1 - b1**t) / (sqrt(v/(1 - b2**t)) + eps)
    ```

    Unlike optax's, it works in float32 or wider, and takes a sparse gradient as its
    dense form.

    Paper: Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015.

    Args:
        b1: The first moment's rate, in [0, 1).
        b2: The second moment's rate, in [0, 1).
        eps: Added to the denominator.
        eps_root: Added to the second moment, under the root.
        mu_dtype: The first moment's dtype, if it is not `state_dtype`.
        nesterov: Whether the first moment looks one step ahead (Dozat, 2016).
        bias_correction: Whether to divide by `1 - b**t`. DeBERTa does not.
        eps_placement: `"denominator"` as above, or `"before_correction"` to divide by
            `(sqrt(v) + eps) / sqrt(1 - b2**t)`, as `torch.optim.SparseAdam` does.
        state_dtype: The moments' dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range, or is a half-precision array.

    Examples:
        >>> tx, g = scale_by_adam(), jnp.array([300.0, 0.0], jnp.float16)
        >>> print(tx.update(g, tx.init(g))[0].round(4))
        [1. 0.]
    """
    b1 = check_decay_rate("b1", b1)
    b2 = check_decay_rate("b2", b2)
    eps = check_epsilon(eps)
    under_root = check_optional("eps_root", eps_root, 0)
    place = check_choice("eps_placement", eps_placement, ("denominator", "before_correction"))

    def formula_at(t: jax.Array) -> Formula:
        mean = moments.corrected_mean(b1, t if bias_correction else None, nesterov=nesterov)
        c2 = 1 / moments.bias(b2, t) if bias_correction else 1.0
        floor = eps * c2**0.5 if place == "before_correction" else eps

        def direction(step: Step) -> jax.Array:
            _, nu = step.new
            v = nu * like(c2, nu)
            if not is_zero(under_root):
                v += like(under_root, v)
            return mean(step) / (root(v) + like(floor, v))

        return direction

    return moments.adam_like(AdamState, (b1, b2), formula_at, state_dtype, mu_dtype)
