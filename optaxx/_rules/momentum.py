"""Heavy-ball and Nesterov momentum."""

from __future__ import annotations

import jax
import optax
from jax.typing import DTypeLike

from optaxx._arguments import check_number, check_precise
from optaxx._dtypes import like
from optaxx._precision.storage.formats import Slot
from optaxx._rules.elementwise import Step, elementwise
from optaxx._state.classes import MomentumState
from optaxx._types import Scalar


def scale_by_momentum(
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    dampening: Scalar = 0.0,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum's direction. Chain it with a learning rate.

    ```
    v = momentum*v + (1 - dampening)*g
    direction = v                          Nesterov: g + momentum*v
    ```

    This is `optax.trace` with dampening, which applies from the first step (PyTorch
    spares that one). With a sparse gradient, the other rows keep moving under their momentum.

    Paper: Sutskever et al.,
    [Initialization and Momentum](https://proceedings.mlr.press/v28/sutskever13.html), 2013.

    Args:
        momentum: The velocity's rate, in [0, 1].
        nesterov: Whether to look one step ahead.
        dampening: In [0, 1]; 0 with `nesterov`.
        state_dtype: The velocity's dtype. bfloat16 and int8 are rounded stochastically.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, g = scale_by_momentum(0.5, nesterov=True), jnp.array([2.0, -4.0])
        >>> print(tx.update(g, tx.init(g))[0])
        [ 3. -6.]
    """
    momentum = check_precise("momentum", momentum, at_least=0, at_most=1)
    dampening = check_number("dampening", dampening, at_least=0, at_most=1)
    if nesterov and not isinstance(dampening, jax.Array) and dampening:
        raise ValueError(f"dampening must be 0 with nesterov, got {dampening}.")

    def advance(v: jax.Array, g: jax.Array) -> jax.Array:
        return like(momentum, v) * v + like(1 - dampening, g) * g

    def direction(step: Step) -> jax.Array:
        (v,) = step.new
        return step.addend + like(momentum, v) * v if nesterov else v

    slots = {"trace": Slot(advance, linear=True)}
    return elementwise(MomentumState, slots, lambda t: direction, state_dtype)
