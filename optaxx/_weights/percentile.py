"""An exact percentile of many arrays' magnitudes, without sorting or joining them."""

import math
from collections.abc import Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._backends import cpu
from optaxx._dtypes import wide_dtype
from optaxx._trees import norms
from optaxx._types import Scalar


def threshold(arrays: Sequence[jax.Array], percentile: Scalar) -> jax.Array:
    """Returns the magnitude below which lie the same entries as below NumPy's percentile.

    That is the first entry at or above the interpolated value. Non-negative floats sort as
    their bits do, so it is found a bit at a time, each by counting the entries below.
    """
    size = sum(map(norms.global_size, arrays))
    counter = jax.dtypes.canonicalize_dtype(np.uint64)
    if size > jnp.iinfo(counter).max:
        raise ValueError(f"To rank {size:,} weights, enable x64 or use per_tensor=True.")
    if isinstance(percentile, jax.Array):
        rank = jnp.ceil(float(size - 1) * percentile.clip(0, 100) / 100).astype(counter)
        rank = jnp.minimum(rank, counter.type(size - 1))
    else:
        rank = counter.type(math.ceil((size - 1) * Fraction(str(percentile)) / 100))
    return _nth_smallest([jax.lax.stop_gradient(x) for x in arrays], rank)


@jax.jit  # So that the loop is compiled once for each shape outside `jit` too.
def _nth_smallest(arrays: list[jax.Array], rank: jax.Array) -> jax.Array:
    counter = rank.dtype
    dtype = jnp.finfo(jnp.result_type(*map(wide_dtype, arrays))).dtype
    bits = np.dtype(f"int{8 * dtype.itemsize}")

    arrays = [abs(x) if jnp.iscomplexobj(x) else x for x in arrays]

    def count_below(limit: jax.Array) -> jax.Array:
        def below(x: jax.Array) -> jax.Array:
            # Not `abs(x)`, which XLA would move out of the loop and store.
            return ((-limit < x) & (x < limit)).astype(counter)

        def on_a_cpu(arrays: list[jax.Array]) -> list[jax.Array]:
            # Unless they seem to change with the limit, XLA stores bfloat16 arrays widened.
            arrays, _ = jax.lax.optimization_barrier((arrays, limit))
            return [cpu.fused_sum(below, x) for x in arrays]

        counts = cpu.on_one_cpu(on_a_cpu, lambda xs: [below(x).sum() for x in xs], arrays)
        return jnp.stack([norms.over_shards(count) for count in counts]).sum()

    def refine(i: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | (bits.type(1) << jnp.asarray(8 * bits.itemsize - 2 - i, bits))
        limit = trial.view(dtype)
        return jnp.where(jnp.isfinite(limit) & (count_below(limit) <= rank), trial, found)

    return jax.lax.fori_loop(0, 8 * bits.itemsize - 1, refine, jnp.zeros((), bits)).view(dtype)
