"""The state of any optimizer in one byte an entry.

Each step decodes the state, runs the optimizer on floats, and encodes the result. `compactable`
chooses the arrays. Our own rules do all this for themselves, so their state is left to them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import optax

from optaxx._dtypes import is_float, is_half, widen
from optaxx._precision import compactable
from optaxx._precision.storage import formats, int8
from optaxx._precision.storage.formats import Stored
from optaxx._precision.storage.rounding_noise import CountAndRows
from optaxx._state import steps
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import CompactState, Quantized
from optaxx._state.placement import init_at_once
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import as_inner, transformation
from optaxx._tables.arithmetic import map_values
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import norms, paths
from optaxx._trees.leaves import Leaves
from optaxx._types import Tree

_Inputs: TypeAlias = tuple[list[Stored], list[Leaf]]  # The coded arrays, and the gradients.
_Result: TypeAlias = tuple[Tree, Tree]  # The updates, and the new inner state in floats.
_Scales: TypeAlias = list[jax.Array | None]  # For each coded array. One in bfloat16 has none.


def compact_state(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Keeps the weight-shaped state of any optimizer in one byte an entry.

    The format is that of `state_dtype=jnp.int8`: a byte for each entry and a scale for each row,
    rounded at random, without bias. `inner` sees float32 state and gradients.

    These are left as they are: copies and averages of the weights, accumulated gradients, counts,
    factors such as Shampoo's, complex and float64 state, and leaves of fewer than 4,096 entries. A
    large vector, or a matrix with fewer than 8 columns, gets bfloat16. `summary` shows the result.

    In a rule of your own, an array counts as a copy of the weights if `init` computes it from them.

    These limits hold here and for `state_dtype=jnp.int8`, which is faster and rounds less:

    - Within a row, gradients may differ by a factor of about 65,000. After a larger outlier, the
      rest of that row takes smaller steps until the second moment has forgotten it.
    - A slow average gathers noise, so a momentum of 0.99 can take longer to settle.
    - An update cannot be differentiated, and under `lazy` a matrix cannot be looked up by column.
    - Inside `shard_map`, a leaf's size is that of all its shards, but its rows are one shard's.

    A rule that subtracts two nearly equal moments, or computes the weights from its sums, cannot
    work from rounded state. Centred RMSProp, COCOB and MADGRAD are refused. Keep float32 state for
    any such rule of your own, such as FTRL.

    Args:
        inner: Any transformation, ours or stock optax. For sparse gradients, put `lazy` outside.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `init`, if `inner` holds `lazy` or a deferred optimizer, or a rule that
            cannot work from rounded state, such as centred RMSProp.

    Examples:
        >>> state = compact_state(optax.lion(1e-4)).init(jnp.ones((1000, 256)))
        >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1000  # Without it, 1024.
        260
    """
    checked = as_inner("inner", inner)

    def init(params: Tree) -> CompactState:
        state = init_at_once(functools.partial(compactable.first_state, checked.init), params)
        return check_order(CompactState(jnp.zeros((), jnp.int32), state))

    def update(
        updates: Tree, state: CompactState, params: Tree = None, **extra: object
    ) -> tuple[Tree, CompactState]:
        grads = Leaves(updates)
        layout = _Layout(state.inner_state)
        old_arrays = [coded.stored for coded in layout.coded]

        def step(inputs: _Inputs) -> _Result:
            arrays, gradients = inputs
            wide = grads.replace(map_values(widen, g) for g in gradients)
            return checked.update(wide, layout.decoded(arrays), params, **extra)

        def scales_for(new_state: Tree) -> _Scales:
            return list(map(_scales, layout.values_in(new_state), old_arrays))

        (out, new_state), scales = _with_scales(step, scales_for, (old_arrays, list(grads)))

        # An array whose rule took no step, under a guard or a window, must not be rounded again.
        call = steps.Call(state.inner_state, new_state)
        idle = [call.was_idle_at(coded.path) for coded in layout.coded]
        count = CountAndRows.of(state.count)
        new_arrays = []
        for k, values in enumerate(layout.values_in(new_state)):
            rows = count.rows.get(paths.dotted(("inner_state", *layout.coded[k].path)))
            noise = count.seed(k, rows).bits(values.shape)
            encoded = _encoded(values, scales[k], noise)
            new_arrays.append(Skip(idle[k]).undo(encoded, old_arrays[k]))

        # The count seeds the noise, so it goes on whenever any array has been rounded.
        nothing_moved = _all_of([call.was_idle(), *idle])
        count = Skip(nothing_moved).undo(count.next(), count)
        out = jax.tree.map(lambda x: widen(x) if is_half(x) else x, out)
        return out, CompactState._make([count.as_field(), layout.encoded(new_state, new_arrays)])

    return transformation(init, update, "compact_state")


@dataclasses.dataclass(frozen=True)
class _Coded:
    """An array that has to be decoded before a step, and encoded after it."""

    path: paths.Path
    stored: Stored


class _Layout:
    """Where the coded arrays are in a state, and the way between its two forms."""

    def __init__(self, state: Tree) -> None:
        self._state = state
        # This tree has the inner optimizer's own structure, with a `_Coded` for some leaves.
        marked = jax.tree.map_with_path(_marked, state, is_leaf=_is_left_whole)
        self._leaves, self._structure = jax.tree.flatten(marked)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, _Coded)]
        self.coded: list[_Coded] = [self._leaves[i] for i in self._places]

    def decoded(self, arrays: Sequence[Stored]) -> Tree:
        """Returns the state as the inner optimizer knows it, with these for its coded arrays."""
        leaves = list(self._leaves)
        for place, stored in zip(self._places, arrays, strict=True):
            leaves[place] = formats.decode(stored, int8.BY_ROW)
        return self._structure.unflatten(leaves)

    def values_in(self, decoded: Tree) -> list[jax.Array]:
        """Returns the floats that are to be encoded. A float64 setting may have widened them."""
        leaves = self._structure.flatten_up_to(decoded)
        return [leaves[place].astype(jnp.float32) for place in self._places]

    def encoded(self, decoded: Tree, arrays: Sequence[Stored]) -> Tree:
        """Undoes `decoded`."""
        leaves = self._structure.flatten_up_to(decoded)
        for place, stored in zip(self._places, arrays, strict=True):
            leaves[place] = stored
        by_leaf = self._structure.unflatten(leaves)
        return jax.tree.map(_as_field, self._state, by_leaf, is_leaf=_is_left_whole)


def _is_left_whole(node: Tree) -> bool:
    return isinstance(node, Quantized) or compactable.rounds_its_own(node)


def _marked(keys: jax.tree_util.KeyPath, node: Tree) -> Tree:
    """Turns a field in int8 into the tree that its rule knows, with each coded array marked."""
    if not isinstance(node, Quantized):
        return node
    leaves = []
    for (path, _), stored in zip(paths.flatten(node.codes), formats.leaves_of(node), strict=True):
        if isinstance(stored, Quantized) or (is_float(stored) and stored.dtype == jnp.bfloat16):
            leaves.append(_Coded((*paths.words(keys), "codes", *path), stored))
        else:
            leaves.append(stored)
    return paths.structure(node.codes).unflatten(leaves)


def _as_field(old: Tree, new: Tree) -> Tree:
    """Undoes `_marked`, given new arrays in place of the marks."""
    if not isinstance(old, Quantized):
        return new
    return formats.from_leaves(paths.structure(old.codes).flatten_up_to(new), like=old)


def _with_scales(
    step: Callable[[_Inputs], _Result], scales_for: Callable[[Tree], _Scales], inputs: _Inputs
) -> tuple[_Result, _Scales]:
    """Returns the result of a step, and the scales for its new state.

    A row cannot be encoded before its largest value is known, so XLA would store all the new state
    in float32. It moves fewer bytes if the step runs twice: once for the scales, and once for the
    rest. The barrier keeps XLA from merging the two.
    """
    coded_arrays, _ = inputs
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs))
    if not is_traced or not coded_arrays:
        out, new_state = step(inputs)
        return (out, new_state), scales_for(new_state)

    traced_once = jax.jit(step, inline=True)
    out, new_state = traced_once(inputs)
    scales = scales_for(new_state)
    if traced_once.trace(inputs).jaxpr.effects:  # A callback must not run twice.
        return (out, new_state), scales
    inputs, scales = jax.lax.optimization_barrier((inputs, scales))
    return traced_once(inputs), scales


def _scales(values: jax.Array, old: Stored) -> jax.Array | None:
    """Returns powers of two, so that an entry that has not changed keeps its value."""
    if not isinstance(old, Quantized):
        return None
    largest, has_negative = int8.extent(values, old.scales)
    largest = norms.over_columns(largest, old.scales, jax.lax.pmax)
    has_negative = norms.over_columns(has_negative, old.scales, jax.lax.pmax)
    return int8.BY_ROW.scales(int8.power_above(largest), has_negative)


def _encoded(values: jax.Array, scales: jax.Array | None, noise: jax.Array) -> Stored:
    if scales is None:
        return formats.to_bfloat16(values, noise)
    return Quantized(int8.BY_ROW.encode(values, scales, noise), scales)


def _all_of(flags: Sequence[jax.Array | None]) -> jax.Array | None:
    """Returns whether all the flags are true, where `None` is known to be false."""
    known = [flag for flag in flags if flag is not None]
    return jnp.stack(known).all() if len(known) == len(flags) else None
