"""False dependencies, which make XLA compute things in an order that needs less memory.

XLA orders a program only by which value needs which. On a CPU it also removes barriers before it
forms its loops. So the one way to say "this comes later" is to make it depend on a flag that is
always false, though XLA cannot know that. No result depends on any of this.

`tests/backends/test_scheduling.py` shows what each use saves. One that saves nothing should go.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def after(
    never: jax.Array, x: jax.Array, *, replacing: jax.Array | None = None, stored: bool = False
) -> jax.Array:
    """Returns `x`, computed only once the flag `never` has been.

    Args:
        never: A flag that is always false, such as `norm < 0`. It must broadcast to `x`.
        x: Any numbers.
        replacing: The array whose buffer `x` is to take over, if any. `x` is broadcast to it.
        stored: Whether to compute `x` once and keep it. XLA repeats a select in each loop that
            uses its result, but it does not repeat a division.
    """
    if stored:
        return jax.lax.div(x, jnp.where(never, x, jnp.ones_like(x)))
    return jnp.where(never, jnp.zeros_like(x) if replacing is None else replacing, x)


def never_after(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns a flag that is false, and is known only once all these arrays are."""
    # No size is -1. XLA would see through `< 0`.
    flags = [jnp.abs(x).sum(dtype=jnp.float32) == -1 for x in arrays]
    return jnp.stack(flags).any() if flags else jnp.array(False)
