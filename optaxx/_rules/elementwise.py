"""The driver of every element-wise rule.

A rule gives its slots and its formula, for one dense leaf in float32 or wider. A slot is an array
of state for each weight, with the function that advances it. Momentum, for example, is

    slots = {"trace": Slot(lambda trace, g: 0.9 * trace + g)}
    elementwise(MomentumState, slots, lambda t: lambda step: step.new[0], state_dtype)

The state's class declares what each slot holds, as in `trace: Means`. See `_state/traits`.

For each leaf, the driver decodes the slots, advances them, and stores them again: rounded if the
format is narrow, and unchanged if the step is skipped. It then calls the formula on what it has
stored. A sparse gradient is taken as its dense form, unless the rule has a step of its own for one.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._backends import cpu
from optaxx._dtypes import abs_square, root, widen
from optaxx._precision.storage import formats
from optaxx._precision.storage.formats import Slot, Stored, main_array
from optaxx._precision.storage.rounding_noise import CountAndRows, RowIds
from optaxx._state import base, gathered
from optaxx._state.checks import link_order
from optaxx._state.classes import Quantized
from optaxx._state.skipped_step import Skip
from optaxx._state.traits import MOMENTS
from optaxx._state.wrapping import Transformation, transformation
from optaxx._tables.arithmetic import map_values, zeroed_if
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, is_sparse
from optaxx._trees import norms, stacked_layers, stacked_tables
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Tree


class Step(NamedTuple):
    """What a formula sees of one leaf. The slots' values are in the rule's order."""

    gradient: jax.Array
    old: tuple[jax.Array, ...]
    new: tuple[jax.Array, ...]
    addend: Leaf  # The gradient, still sparse if it came so, which is cheaper to add.


Formula = Callable[[Step], jax.Array]


class LeafStep(NamedTuple):
    """One step of a rule on one leaf, whose slots are known by their place `k`."""

    slots: list[Slot]
    formula: Formula
    skip: Skip
    now: CountAndRows
    number: jax.Array | np.uint32  # The leaf's place, so that it gets noise of its own.
    rows: RowIds | None  # Where in its table the leaf is, if it is only a block.

    def advance(self, k: int, old: Stored, gradient: jax.Array) -> Stored:
        """Returns a slot after this step, in the format that it came in."""
        array = main_array(old)
        if array.ndim != gradient.ndim:
            gradient = _rms(gradient, array)
        seed = self.now.seed(len(self.slots) * self.number + k, self.rows)
        return formats.of(array.dtype).advance(self.slots[k], old, gradient, seed, self.skip)

    def direction(
        self, gradient: jax.Array, old: list[Stored], new: list[Stored], addend: Leaf | None = None
    ) -> jax.Array:
        """Calls the formula on what is stored, so that XLA can update the state in place."""

        def value(slot: Slot, stored: Stored) -> jax.Array:
            x = formats.decode(stored)
            if x.ndim != gradient.ndim:
                x = jnp.expand_dims(x, tuple(range(x.ndim, gradient.ndim)))
            return x if slot.is_real else x.astype(jnp.promote_types(x.dtype, gradient.dtype))

        step = Step(
            gradient=gradient,
            old=tuple(map(value, self.slots, old)),
            new=tuple(map(value, self.slots, new)),
            addend=gradient if addend is None else addend,
        )
        return self.formula(step)


SparseStep = Callable[[LeafStep, str, IndexedSlices, list[Stored]], tuple[Leaf, list[Stored]]]


class _Counted(Protocol):
    @property
    def count(self) -> jax.Array: ...


S = TypeVar("S", bound=_Counted)


def elementwise(
    state_type: type[S],
    slots: Mapping[str, Slot],
    formula_at: Callable[[jax.Array], Formula],
    state_dtype: DTypeLike | None,
    *,
    settings: Callable[[], Mapping[str, jax.Array]] = dict,
    mu_dtype: DTypeLike | None = None,
    on_sparse: SparseStep | None = None,
    stacked: Mask = None,
) -> Transformation:
    """Makes a transformation of a rule.

    Args:
        state_type: The state's class, with a field `count` and one for each slot.
        slots: The slots, by the name of their field.
        formula_at: Gives the formula of the direction for step `t`, which starts at 1. What
            depends on `t` alone is then computed once, and not for each leaf.
        state_dtype: The user's argument.
        settings: Gives the state's other fields, such as the betas that an export needs.
        mu_dtype: The user's argument for the slot `mu` alone, as in optax.
        on_sparse: The rule's own step for a sparse gradient, which is also given the leaf's path.
        stacked: The stacks of tables, for a slot that has one number a row.
    """
    slots = _as_declared(slots, state_type)
    first_formats = dict.fromkeys(slots, formats.requested(state_dtype))
    if mu_dtype is not None:
        first_formats["mu"] = formats.requested(mu_dtype, "mu_dtype")

    rule_name = state_type.__name__.removesuffix("State")
    is_linear = all(slot.linear for slot in slots.values())
    check_place = link_order.check_change if is_linear else link_order.check_rule

    def make_state(count: Tree, fields: Mapping[str, Tree]) -> S:
        return state_type(**{"count": count, **fields, **settings()})

    def init(params: Tree) -> S:
        fields = {}
        for name, slot in slots.items():
            like = _one_entry_a_row(params, stacked) if slot.by_row else params
            fields[name] = first_formats[name].first(slot, like)
        return make_state(jnp.zeros((), jnp.int32), fields)

    def update(updates: Tree, state: S, params: Tree = None, **extra: object) -> tuple[Tree, S]:
        grads = Leaves(updates, params)
        check_place(rule_name, grads)
        skip = Skip.of(state)
        now = CountAndRows.of(state.count).next()
        formula = formula_at(now.count.astype(float))
        by_slot = []
        for name, slot in slots.items():
            row_depths = stacked_tables.row_depths(grads, stacked) if slot.by_row else None
            by_slot.append(_by_leaf(grads, getattr(state, name), row_depths))

        def step_for(number: jax.Array | np.uint32, rows: RowIds | None) -> LeafStep:
            return LeafStep(list(slots.values()), formula, skip, now, number, rows)

        def step_leaf(
            number: jax.Array | np.uint32, rows: RowIds | None, gradient: Leaf, old: list[Stored]
        ) -> tuple[jax.Array, list[Stored]]:
            return on_every_entry(step_for(number, rows), gradient, old)

        # Leaves of one shape are then traced and lowered once. Outside `jit`, this would compile.
        once_a_shape = jax.jit(step_leaf) if isinstance(now.count, jax.core.Tracer) else step_leaf

        directions = []
        for i, gradient in enumerate(grads):
            old = [leaves[i] for leaves in by_slot]
            if on_sparse is not None and is_sparse(gradient):
                step = step_for(np.uint32(i), None)
                direction, new = on_sparse(step, grads.names[i], gradient, old)
            else:
                rows = now.rows.get(grads.names[i]) if now.rows else None
                is_a_table = is_sparse(gradient) or gathered.is_repeatable(gradient)
                run = step_leaf if is_a_table else once_a_shape
                direction, new = run(np.uint32(i), rows, gradient, old)
            directions.append(direction)
            for leaves, stored in zip(by_slot, new, strict=True):
                leaves[i] = stored

        fields = {}
        for name, leaves in zip(slots, by_slot, strict=True):
            fields[name] = _as_tree(grads, leaves, getattr(state, name))
        return grads.replace(directions), skip.handled(make_state(now.as_field(), fields), *slots)

    return transformation(init, update, f"scale_by_{rule_name.lower()}")


def on_every_entry(step: LeafStep, g: Leaf, old: list[Stored]) -> tuple[jax.Array, list[Stored]]:
    """Returns a leaf's direction, and its new slots."""
    g = map_values(widen, g)
    if is_sparse(g) and main_array(old[0]).ndim < g.ndim:
        g = g.to_dense()
    gradient = gathered.dense(g, formats.decode(old[0])) if is_sparse(g) else g

    def advance(k: int, stored: Stored) -> Stored:
        return step.advance(k, stored, gathered.again(gradient))

    new = []
    for k, (slot, stored) in enumerate(zip(step.slots, old, strict=True)):
        is_exact = formats.of(main_array(stored).dtype).exact
        if not (is_sparse(g) and slot.linear and is_exact):
            new.append(advance(k, stored))
            continue
        values = formats.decode(stored)
        add_rows = functools.partial(_add_rows, slot, g, step.skip)
        if gathered.is_repeatable(gradient):  # Off a CPU, the gather moves fewer bytes.
            new.append(cpu.on_one_cpu(add_rows, functools.partial(advance, k), values))
        else:
            new.append(add_rows(values))
    addend = gradient if gathered.is_repeatable(gradient) else g
    return step.direction(gradient, old, new, addend), new


def _add_rows(slot: Slot, g: IndexedSlices, skip: Skip, old: jax.Array) -> Stored:
    """Advances a linear slot in place."""
    zero = jnp.zeros((), old.dtype)
    added = map_values(lambda x: slot.advance(zero, x), g)
    if skip.flag is not None:  # Skipping ahead of the scatter lets it work in place.
        added = zeroed_if(skip.flag, added)
    return added + skip.keep(slot.advance(old, zero), old)


def _as_declared(slots: Mapping[str, Slot], state_type: type) -> dict[str, Slot]:
    """Returns each slot with what the state's class says that it holds."""
    declared = base.declared(state_type)
    if "count" not in declared:
        raise TypeError(f"{state_type.__name__} needs a field `count`, for the number of steps.")
    known = {}
    for name, slot in slots.items():
        if declared.get(name) not in MOMENTS:
            raise TypeError(
                f"{state_type.__name__} must declare {name!r} as Means, Magnitudes or Squares."
            )
        known[name] = slot._replace(holds=declared[name])
    return known


def _one_entry_a_row(params: Tree, stacked: Mask) -> Tree:
    """Returns a tree like the parameters, in which each weight lacks the axes within its rows."""
    leaves = Leaves(params)
    rows = []
    for weight, zeros in zip(
        leaves.arrays(), stacked_tables.counters(leaves, stacked), strict=True
    ):
        rows.append(weight if zeros.ndim == jnp.ndim(weight) else zeros.astype(weight.dtype))
    return leaves.replace(rows)


def _by_leaf(grads: Leaves, field: Tree, row_depths: Sequence[int] | None) -> list[Stored]:
    """Returns a field of the state as a list, with its shapes checked."""
    if not isinstance(field, Quantized):
        return list(grads.of(field, row_depths=row_depths))
    as_floats = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), field.codes)
    grads.of(as_floats, row_depths=row_depths)
    leaves = formats.paired(grads.matching(field.codes), grads.matching(field.scales))
    for name, stored in zip(grads.names, leaves, strict=True):
        if not stacked_layers.is_flattened(name):
            formats.require_scales(name, stored)
    return leaves


def _as_tree(grads: Leaves, leaves: Sequence[Stored], field: Tree) -> Tree:
    """Undoes `_by_leaf`."""
    if not isinstance(field, Quantized):
        return grads.replace(leaves, field)
    codes, scales = formats.unpaired(leaves)
    return Quantized(grads.replace(codes, field.codes), grads.replace(scales, field.scales))


def _rms(g: jax.Array, slot: jax.Array) -> jax.Array:
    """Returns the root mean square of each row."""
    squares = abs_square(g).mean(tuple(range(slot.ndim, g.ndim)))
    return root(norms.over_columns(squares, slot, jax.lax.pmean))
