"""Half-precision weights that lose no small step.

Beside each weight, a state may keep an `extra`: a float32 copy, or one byte that counts 256ths of
the weight's last digit. With neither, the weight is rounded stochastically.
"""

import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._dtypes import is_float, is_half, wide_dtype, widen
from optaxx._precision.storage.rounding_noise import CountAndRows, RowIds, Seed, cut_to_bfloat16
from optaxx._state import search
from optaxx._state.classes import LearningRateState, MasterState, RoundingState
from optaxx._trees import paths
from optaxx._types import T, Tree


class Weight(NamedTuple):
    """A weight, and what is kept beside it."""

    value: jax.Array
    extra: jax.Array | None

    def precise(self) -> jax.Array:
        """Returns the weight with all its digits.

        If it was changed from outside, that change wins.
        """
        value, extra = self
        if extra is None or not is_half(value):
            return widen(value)
        if extra.dtype == jnp.int8:
            wide = widen(value)
            share = extra.astype(jnp.float32) / 256
            # Just below a power of two, the last digit is worth half as much.
            near = wide + share * _last_digit(wide, value.dtype)
            return wide + share * _last_digit(near, value.dtype)
        # As bits: XLA may compare half floats in float32, and drop the rounding as redundant.
        bits = jnp.dtype(f"uint{8 * value.dtype.itemsize}")
        same = extra.astype(value.dtype).view(bits) == value.view(bits)
        return jnp.where(same, extra, widen(value))

    def moved_by(self, step: jax.Array, seed: Seed | None) -> "Weight":
        """Returns the next weight, still widened, and its extra.

        With no seed it rounds to nearest.
        """
        return self.holding(self.rounded(self.precise() + step, step, seed))

    def rounded(self, target: jax.Array, step: jax.Array, seed: Seed | None) -> jax.Array:
        """Returns where `step` leads, rounded at random to a value that this weight can hold."""
        value, extra = self
        if seed is None or not is_half(value) or self._has_a_copy():
            return target
        target = target.astype(jnp.float32)

        # The step's first bits are the same on another mesh, where sums are taken in another order.
        salt = jax.lax.stop_gradient(step).astype(jnp.float32).view(jnp.uint32) >> 15
        noise = seed.salted_bits(salt)
        if extra is None and value.dtype == jnp.bfloat16:
            return cut_to_bfloat16(target, noise)

        lost_bits = 16 if extra is None else 8
        fine, digit = _in_digits(target, value.dtype)
        kept = (fine + (noise >> (32 - lost_bits)).astype(jnp.int32)) >> lost_bits
        return _as_if(kept.astype(jnp.float32) * (digit * 2.0 ** (lost_bits - 16)), target)

    def _has_a_copy(self) -> bool:
        return self.extra is not None and self.extra.dtype != jnp.int8

    def holding(self, target: jax.Array) -> "Weight":
        """Returns the weight, still widened, and the extra that are together nearest `target`."""
        value, extra = self
        if extra is not None and extra.dtype != jnp.int8:
            return Weight(target, target.astype(extra.dtype))
        if extra is None or not is_half(value):
            return Weight(target, extra)
        target = target.astype(jnp.float32)
        fine, digit = _in_digits(target, value.dtype)
        parts = (fine + 128) >> 8  # In 256ths of a last digit.
        extra = parts.astype(jnp.int8)
        return Weight(
            _as_if(((parts - extra.astype(jnp.int32)) >> 8).astype(jnp.float32) * digit, target),
            extra,
        )


def wide_copy(weight: jax.Array) -> jax.Array:
    """Returns a real copy: `astype` may return the same buffer, which could not be donated."""
    return jnp.array(weight, wide_dtype(weight), copy=True)


def rounded_like(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x` rounded as `weight` is, and widened again. XLA may drop such a pair of casts."""
    if not is_half(weight):
        return x
    x = x.astype(jnp.float32)
    digit = _last_digit(x, weight.dtype)
    return _as_if(jnp.round(x * _reciprocal(digit)) * digit, x)


def seed(state: Tree, name: str, rows: RowIds | None = None) -> Seed | None:
    """Returns the noise for a weight's rounding, if its state asks for any."""
    if not isinstance(state, RoundingState | LearningRateState):
        return None
    count = CountAndRows.of(state.count)
    return count.seed(zlib.crc32(name.encode()), rows or count.rows.get(name))


def keepers(opt_state: Tree) -> dict[str, MasterState | RoundingState]:
    """Returns the outermost state that looks after each weight's precision, by path."""
    found = {}
    for state, _ in reversed(search.find(opt_state, (MasterState, RoundingState))):
        for path, extra in paths.flatten(extras_in(state)):
            if extra is not None or isinstance(state, RoundingState):
                found[paths.dotted(path)] = state
    return found


def extras_in(state: MasterState | RoundingState) -> Tree:
    return state.master if isinstance(state, MasterState) else state.correction


def extras(opt_state: Tree) -> dict[str, jax.Array]:
    """Returns the extra of each weight that has one, by path."""
    found = {}
    for state, _ in search.find(opt_state, (MasterState, RoundingState)):
        found |= paths.named(extras_in(state))
    return found


def weights(params: Tree, opt_state: Tree) -> dict[str, Weight]:
    """Returns each trained weight with its extra, by path."""
    values = paths.named(params)
    kept = extras(opt_state)
    paths.require_owners(kept, values)
    return {k: Weight(x, kept.get(k)) for k, x in values.items() if is_float(x)}


def with_extras(opt_state: T, new: dict[str, jax.Array]) -> T:
    """Undoes `extras`."""
    opt_state = search.rewrite(
        opt_state, MasterState, lambda x: x._replace(master=paths.updated(x.master, new))
    )
    return search.rewrite(
        opt_state, RoundingState, lambda x: x._replace(correction=paths.updated(x.correction, new))
    )


def _in_digits(x: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns `x` as a whole number of 65,536ths of its last digit in `dtype`, and that digit."""
    digit = _last_digit(x, dtype)
    return (x * (_reciprocal(digit) * 2**16)).astype(jnp.int32), digit


def _last_digit(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the gap between the values of `dtype` near `x`.

    It is finite, and far above underflow.
    """
    info = jnp.finfo(dtype)
    power = (jax.lax.stop_gradient(x).view(jnp.uint32) & np.uint32(0x7F800000)).view(jnp.float32)
    return power.clip(max(float(info.tiny), 2.0**-100), 2.0**127) * float(info.eps)


def _reciprocal(power: jax.Array) -> jax.Array:
    """Returns 1 over a power of two, exactly. An accelerator's division need not be exact."""
    return (np.uint32(0x7F000000) - power.view(jnp.uint32)).view(jnp.float32)


@jax.custom_jvp
def _as_if(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """Returns `rounded`, with the derivative of `exact`, which it equals on average."""
    return jnp.where(jnp.isfinite(exact), rounded, exact)


_as_if.defjvps(None, lambda dx, *_: dx)
