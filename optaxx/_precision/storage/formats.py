"""The formats in which state is kept between steps. Arithmetic is float32 or wider in all."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._arguments import is_zero
from optaxx._backends import cpu, meshes, scheduling
from optaxx._dtypes import has_half, is_half, shape_of, wide_dtype, widen
from optaxx._precision.storage import int8
from optaxx._precision.storage.rounding_noise import Seed, cut_to_bfloat16
from optaxx._state import base, gathered, probing, search
from optaxx._state.classes import Quantized
from optaxx._state.placement import init_at_once
from optaxx._state.skipped_step import Skip
from optaxx._state.traits import Holds
from optaxx._tables import gather_scatter
from optaxx._trees import flax_boxes, norms, paths
from optaxx._trees.leaves import Leaves, is_placeholder, per_weight
from optaxx._types import Scalar, Shape, Tree

Stored: TypeAlias = jax.Array | Quantized[jax.Array]
"""One slot of one weight."""

# See `scale_axes`.
_LARGE = 4096  # A leaf with fewer entries keeps its state as floats.
_WIDE = 8  # The fewest entries that a row of int8 may have.
_GROUP = 64  # The fewest that share a scale when the last axis is shorter than that.

OLD_FORMAT = (
    "If it is from format version 1, convert it: pass it to export_state, and the result to "
    'import_state, both with the convention "optaxx".'
)

_REQUESTABLE = "int8", "bfloat16", "float32", "float64", "complex64", "complex128"


class Slot(NamedTuple):
    """One array of state for each weight.

    `advance` takes the old value and the gradient. Given bounds on the magnitudes of those two,
    it must give a bound on the magnitude of the new value.
    """

    advance: Callable[[jax.Array, jax.Array], jax.Array]
    grows: bool = False  # Whether it never decays.
    linear: bool = False  # Whether `advance` is. Then a sparse gradient is added by its rows.
    start: Scalar = 0.0
    by_row: bool = False  # One number for each row of a matrix. `advance` gets the row's RMS.
    holds: Holds = Holds.MEANS  # The driver sets this to what the state's class declares.

    @property
    def is_real(self) -> bool:
        """Whether it is a size, and so is real even for a complex weight."""
        return self.holds is not Holds.MEANS


@dataclasses.dataclass(frozen=True)
class Format:
    """Plain floats of one dtype, or with `None`, of the weight's own but at least float32."""

    dtype: np.dtype | None = None

    exact = True
    """Whether values are stored as they are, so that a sparse gradient can be added in place."""

    def first(self, slot: Slot, params: Tree) -> Tree:
        """Returns the first state, shaped and sharded as these arrays are."""
        state = per_weight(lambda w: _first(slot, w, self.dtype or wide_dtype(w)), params)
        return flax_boxes.with_fewer_axes(state) if slot.by_row else state

    def advance(self, slot: Slot, old: Stored, g: jax.Array, seed: Seed, skip: Skip) -> Stored:
        """Returns the slot after a step."""
        return skip.keep(slot.advance(decode(old), g).astype(self.dtype), main_array(old))


class StochasticBfloat16(Format):
    """bfloat16, rounded up or down at random, without bias.

    Rounding to nearest would lose any change under 1/512 of the value, such as one step
    of an average with rate 0.999.
    """

    exact = False

    def advance(self, slot: Slot, old: Stored, g: jax.Array, seed: Seed, skip: Skip) -> Stored:
        x = _real(slot.advance(decode(old), g), "bfloat16")
        new = skip.keep(to_bfloat16(x, seed.bits(x.shape)), main_array(old))
        # Without the barrier, XLA rounds again in every consumer, from a copy of the old state.
        return cpu.on_one_cpu(jax.lax.optimization_barrier, lambda x: x, new)


class Int8(Format):
    """A byte for each entry and a scale for each row, rounded at random, without bias.

    The scale is the same slot, advanced with the row's largest gradient. That bounds the row
    before its new values are known, so the state is read only once. And a row that only decays
    keeps its codes, so it gathers no noise. In a slot that never decays, an idle entry must keep
    its value while the others grow, so there the scale is a power of two.
    """

    exact = False

    def first(self, slot: Slot, params: Tree) -> Quantized[Tree]:
        def scales(weight: jax.Array) -> jax.Array | None:
            axes = scale_axes(weight)
            if slot.by_row or axes is None:
                return None
            zeros = gather_scatter.counters(weight, axes).astype(jnp.float32)
            return zeros + jnp.asarray(slot.start, jnp.float32)

        def codes(weight: jax.Array) -> jax.Array:
            if slot.by_row or not is_large(weight):
                return _first(slot, weight, wide_dtype(weight))
            if scale_axes(weight) is None:
                return _first(slot, weight, jnp.dtype(jnp.bfloat16))
            dtype = _own_codec(slot.holds).dtype
            code = 0 if is_zero(slot.start) else np.iinfo(dtype).max  # That is the scale itself.
            return jnp.full_like(weight, code, dtype)

        if is_placeholder(params):
            return for_map_params(params)
        return Quantized(
            codes=flax_boxes.with_fewer_axes(per_weight(codes, params)),
            scales=flax_boxes.with_fewer_axes(per_weight(scales, params)),
        )

    def advance(self, slot: Slot, old: Stored, g: jax.Array, seed: Seed, skip: Skip) -> Stored:
        assert isinstance(old, Quantized)
        values = _real(slot.advance(decode(old), g), "int8")
        largest = int8.largest(values if slot.grows else gathered.again(g), old.scales)
        largest = norms.over_columns(largest, old.scales, jax.lax.pmax)
        scales = int8.power_above(largest) if slot.grows else slot.advance(old.scales, largest)

        # A divisor that became zero, under a first moment that did not, would throw the weight.
        codec = int8.ByDtype(old.codes.dtype)
        codes = codec.encode(values, scales, seed.bits(values.shape), floor=slot.is_real)

        def in_place(codes: jax.Array) -> jax.Array:
            # Without a select, XLA encodes again in each consumer, from a copy of the old codes.
            codes = codes.astype(self.dtype)
            if skip.flag is None:
                codes = scheduling.after(seed.count < 0, codes, replacing=old.codes)
            return jax.lax.optimization_barrier(skip.keep(codes, old.codes))

        def plain(codes: jax.Array) -> jax.Array:
            # To select among bytes, a TPU would copy the old ones.
            return skip.keep(codes, old.codes.astype(codes.dtype)).astype(self.dtype)

        return Quantized(cpu.on_one_cpu(in_place, plain, codes), skip.keep(scales, old.scales))


def is_large(w: jax.Array) -> bool:
    """Whether narrow state is worth its noise. Inside `shard_map`, all the shards count."""
    axes = meshes.varying(w) if isinstance(w, jax.core.Tracer) else ()
    return math.prod([*shape_of(w), *map(jax.lax.axis_size, axes)]) >= _LARGE


def scale_axes(w: jax.Array) -> int | None:
    """Returns how many of a weight's axes its scales have, or `None` if it gets no int8 state."""
    return row_axes(shape_of(w)) if is_large(w) else None


def row_axes(shape: Shape) -> int | None:
    """Like `scale_axes`, for a weight that is large enough.

    Each row of a matrix has a scale, and so does each row in a stack of matrices. A last axis that
    is shorter than any such row, as in a 3x3 convolution, shares its scale with the axes before it.
    """
    if math.prod(shape[1:]) < _WIDE:
        return None
    shortest_row = _WIDE // 2 if len(shape) == 3 else _WIDE
    if shape[-1] >= shortest_row:
        return len(shape) - 1
    for count in reversed(range(1, len(shape))):
        if math.prod(shape[count:]) >= _GROUP:
            return count
    return 1


def require_scales(name: str, stored: Stored) -> None:
    """Raises if int8 state has fewer scales than `init` gives it."""
    if isinstance(stored, Quantized) and stored.scales.ndim < (row_axes(stored.codes.shape) or 0):
        raise ValueError(
            f"The int8 state of {name!r} has scales of shape {stored.scales.shape}, and not one "
            f"for each row. {OLD_FORMAT}"
        )


def codec_for(state: Tree, field: str) -> int8.Codec:
    """Returns how a field of a state is encoded, if it is in int8."""
    if base.is_ours(state):
        return _own_codec(search.holds(state, field))
    return int8.BY_ROW


def _own_codec(holds: Holds) -> int8.ByDtype:
    return int8.UNSIGNED if holds is Holds.SQUARES else int8.SIGNED


def for_map_params(codes: Tree) -> Quantized[Tree]:
    """Tells `optax.tree.map_params` that the codes are like the parameters, and the scales not."""
    return Quantized(codes, jnp.zeros(()))


def paired(codes: Sequence[jax.Array], scales: Sequence[jax.Array | None]) -> list[Stored]:
    """Returns each leaf with its scales, if it has any."""
    leaves = []
    for array, own_scales in zip(codes, scales, strict=True):
        leaves.append(array if own_scales is None else Quantized(array, own_scales))
    return leaves


def unpaired(leaves: Sequence[Stored]) -> tuple[list[jax.Array], list[jax.Array | None]]:
    """Undoes `paired`."""
    codes = [main_array(x) for x in leaves]
    scales = [x.scales if isinstance(x, Quantized) else None for x in leaves]
    return codes, scales


def leaves_of(field: Quantized[Tree]) -> list[Stored]:
    """Returns the leaves of a field, `None` too, with the scales of each next to its codes."""
    codes = jax.tree.leaves(field.codes, is_leaf=paths.is_leaf)
    scales = jax.tree.leaves(field.scales, is_leaf=paths.is_leaf)
    return paired(codes, scales)


def from_leaves(leaves: Sequence[Stored], like: Quantized[Tree]) -> Quantized[Tree]:
    """Undoes `leaves_of`."""
    codes, scales = unpaired(leaves)
    return Quantized(
        codes=paths.structure(like.codes).unflatten(codes),
        scales=paths.structure(like.scales).unflatten(scales),
    )


def to_bfloat16(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds up or down by the noise, without bias."""
    return cut_to_bfloat16(x.astype(jnp.float32), noise).astype(jnp.bfloat16)


def requested(state_dtype: DTypeLike | None, name: str = "state_dtype") -> Format:
    """Returns the format that an argument such as `state_dtype` names."""
    if state_dtype is None:
        return Format()
    for name_of_dtype in _REQUESTABLE:
        dtype = jnp.dtype(name_of_dtype)
        if dtype == state_dtype:
            return of(jax.dtypes.canonicalize_dtype(dtype))
    raise ValueError(
        f"{name} must be int8, bfloat16, float32, float64 or complex, got {state_dtype!r}. "
        "(Squared gradients underflow in float16.)"
    )


def of(dtype: np.dtype) -> Format:
    """Returns the format of a slot whose `main_array` has this dtype."""
    if dtype.kind in "iu":
        return Int8(dtype)
    if dtype == jnp.bfloat16:
        return StochasticBfloat16(dtype)
    return Format(dtype)


def main_array(stored: Stored) -> jax.Array:
    """Returns the array that has an entry for each value."""
    return stored.codes if isinstance(stored, Quantized) else stored


def decode(stored: Stored, codec: int8.Codec | None = None) -> jax.Array:
    """Returns the values, in float32 or wider. A slot of one of our rules needs no codec."""
    if not isinstance(stored, Quantized):
        return widen(stored)
    return (codec or int8.ByDtype(stored.codes.dtype)).decode(stored)


def init_wide(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """Returns `init(params)`, with state widened where it is half only because the weights are.

    Stock rules start their moments in the weights' dtype, where small gradients underflow and
    sums stall. State that is half by request, as with `state_dtype`, stays so.
    """
    if not has_half(params):
        return init(params)
    return init_at_once(functools.partial(_widened_state, init), params)


def _widened_state(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    state = init(params)
    if not has_half(state):
        return state

    by_request = probing.half_by_request(init, Leaves(params))
    leaves = []
    for path, x in paths.flatten(state):
        leaves.append(widen(x) if is_half(x) and path not in by_request else x)
    return flax_boxes.rebox(leaves, state)


def _first(slot: Slot, weight: jax.Array, dtype: np.dtype) -> jax.Array:
    x = jnp.zeros_like(weight, dtype)
    if not is_zero(slot.start):
        x += jnp.asarray(slot.start, dtype)
    return x.real if slot.is_real else x


def _real(x: jax.Array, name: str) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise ValueError(f"state_dtype={name} cannot hold complex moments.")
    return x


def decoded(state: Tree, field: str) -> dict[str, jax.Array]:
    """Returns the floats in one field of a state, by the path of their weight."""
    tree = getattr(state, field)
    if not isinstance(tree, Quantized):
        return paths.named(tree)
    values = paths.named(tree.codes)
    for name, scales in paths.named(tree.scales).items():
        values[name] = codec_for(state, field).decode(Quantized(values[name], scales))
    return values
