"""Heavy-ball and Nesterov momentum."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._foundations import checks, rounding
from optaxx._foundations.checks import Scalar
from optaxx._foundations.dtypes import is_half, widen
from optaxx._foundations.guard import Guard
from optaxx._foundations.leaves import Leaves, zeros
from optaxx._foundations.slices import is_sparse, map_values, scaled
from optaxx._foundations.states import MomentumState


def scale_by_momentum(
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    dampening: Scalar = 0.0,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum's direction (Sutskever et al., 2013). Chain it with a learning rate.

    ```
    v = momentum*v + (1 - dampening)*g
    direction = v                          Nesterov: g + momentum*v
    ```

    This is `optax.trace` with dampening, which applies from the first step (PyTorch
    spares that one). A sparse gradient is added into `v` by its rows; every row coasts.

    Args:
        momentum: The velocity's rate, in [0, 1].
        nesterov: Whether to look one step ahead.
        dampening: In [0, 1]; 0 with `nesterov`.
        state_dtype: The velocity's dtype. bfloat16 is rounded stochastically.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
        >>> tx, g = scale_by_momentum(0.5, nesterov=True), jnp.array([2.0, -4.0])
        >>> print(tx.update(g, tx.init(g))[0])
        [ 3. -6.]
    """
    momentum = checks.precise("momentum", momentum, at_least=0, at_most=1)
    dampening = checks.number("dampening", dampening, at_least=0, at_most=1)
    if nesterov and not isinstance(dampening, jax.Array) and dampening:
        raise ValueError(f"dampening must be 0 with nesterov, got {dampening}.")
    state_dtype = rounding.check_state_dtype(state_dtype)

    def init(params: optax.Params) -> MomentumState:
        return MomentumState(jnp.zeros((), jnp.int32), zeros(params, state_dtype))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        grads, guard = Leaves(updates, params), Guard.of(extra)
        count = optax.safe_increment(state.count)

        def accumulate(stream: int, g: Any, v: jax.Array) -> jax.Array:
            g = scaled(g, 1 - dampening)
            if is_sparse(g) and not is_half(v):
                # Skipping ahead of the scatter leaves it free to work in place.
                g = map_values(lambda x: guard.unless_skipped(x, 0), g)
                return guard.vouch(v, scaled(v, guard.unless_skipped(momentum, 1)) + g)
            new = scaled(v, momentum) + g
            return guard.hold(v, rounding.store(new, v.dtype, count, stream))

        pairs = enumerate(zip(grads, grads.of(state.trace), strict=True))
        trace = [accumulate(i, g, v) for i, (g, v) in pairs]
        out = [
            scaled(v, momentum) + scaled(g, 1) if nesterov else widen(v)
            for g, v in zip(grads, trace, strict=True)
        ]
        return grads.replace(out), MomentumState(count, grads.replace(trace, state.trace))

    return optax.GradientTransformationExtraArgs(init, update)
