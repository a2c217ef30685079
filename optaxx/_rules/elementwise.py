"""The driver of every element-wise rule.

A rule gives its slots and its formula, for one dense leaf in float32 or wider. A slot is an array
of state for each weight, with the function that advances it. Momentum, for example, is

    slots = {"trace": Slot(lambda trace, g: 0.9 * trace + g)}
    elementwise(MomentumState, slots, lambda t: lambda step: step.new[0], state_dtype)

The state's class declares what each slot holds, as in `trace: Means`. See `_state/contents`.

For each leaf, the driver decodes the slots, advances them, and stores them again: rounded if the
format is narrow, and unchanged if the step is skipped. It then calls the formula on what it has
stored. A sparse gradient is taken as its dense form. But if a zero gradient changes nothing, as in
Adagrad, the driver visits only the listed rows, and the direction is sparse too.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optaxx._backends import meshes
from optaxx._dtypes import abs_square, root, widen
from optaxx._hints.skipped_step import Skip
from optaxx._state import base, link_order
from optaxx._state.classes import Quantized
from optaxx._state.contents import MOMENTS
from optaxx._state.wrapping import Transformation, transformation
from optaxx._storage import formats
from optaxx._storage.formats import Slot, Stored, main_array
from optaxx._storage.rounding_noise import CountAndRows, RowIds
from optaxx._tables import map_rows
from optaxx._tables.arithmetic import dense, map_values, scaled_by_row, squares_by_row, zeroed_if
from optaxx._tables.coalescing import in_order
from optaxx._tables.indexed_slices import IndexedSlices, Leaf, ids_of, is_sparse, rows_of, view_of
from optaxx._tables.sharded_rows import Rows
from optaxx._trees import norms, stacked_tables
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Tree


class Step(NamedTuple):
    """What a formula sees of one leaf. The slots' values are in the rule's order."""

    gradient: jax.Array
    old: tuple[jax.Array, ...]
    new: tuple[jax.Array, ...]
    addend: Leaf  # The gradient, still sparse if it came so, which is cheaper to add.


_Place = jax.Array | np.uint32
Formula = Callable[[Step], jax.Array]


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
    rests: bool = False,
    stacked: Mask = None,
    own_dtypes: Mapping[str, tuple[str, DTypeLike | None]] | None = None,
) -> Transformation:
    """Makes a transformation of a rule.

    Args:
        state_type: The state's class, with a field `count` and one for each slot.
        slots: The slots, by the name of their field.
        formula_at: Gives the formula of the direction for step `t`, which starts at 1. What
            depends on `t` alone is then computed once, and not for each leaf.
        state_dtype: The user's argument.
        settings: Gives the state's other fields, such as the betas that an export needs.
        rests: Whether a zero gradient leaves the slots as they are, and the direction is the
            gradient times a function of the slots. Then a sparse gradient stays sparse.
        stacked: The stacks of tables, for a slot that has one number a row.
        own_dtypes: For a slot that has an argument of its own, as in optax, its name and value.
    """
    slots = _as_declared(slots, state_type)
    first_formats = dict.fromkeys(slots, formats.requested(state_dtype))
    for name, (argument, dtype) in (own_dtypes or {}).items():
        if dtype is not None:
            first_formats[name] = formats.requested(dtype, argument)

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
        check_place(state_type.__name__.removesuffix("State"), grads)
        skip = Skip.of(state)
        now = CountAndRows.of(state.count).next()
        rule = _Rule(list(slots.values()), formula_at(now.count.astype(float)), skip, now)
        by_slot = []
        for name, slot in slots.items():
            row_depths = stacked_tables.row_depths(grads, stacked) if slot.by_row else None
            by_slot.append(_by_leaf(grads, getattr(state, name), row_depths))

        # Leaves of one shape are then traced and lowered once. Outside `jit`, this would compile.
        on_all = (
            jax.jit(functools.partial(_Rule.on_all, rule))
            if isinstance(now.count, jax.core.Tracer)
            else rule.on_all
        )

        directions = []
        for i, gradient in enumerate(grads):
            old = [leaves[i] for leaves in by_slot]
            if rests:
                gradient = _as_rows_of(grads.names[i], gradient, old)
            if rests and is_sparse(gradient) and _can_visit_rows(gradient, old):
                direction, new = rule.on_rows(np.uint32(i), gradient, old)
            else:
                block = now.rows.get(grads.names[i]) if now.rows else None
                direction, new = on_all(np.uint32(i), gradient, old, block)
            directions.append(direction)
            for leaves, stored in zip(by_slot, new, strict=True):
                leaves[i] = stored

        fields = {}
        for name, leaves in zip(slots, by_slot, strict=True):
            fields[name] = _as_tree(grads, leaves, getattr(state, name))
        return grads.replace(directions), skip.handled(make_state(now.as_field(), fields), *slots)

    return transformation(init, update)


class _Rule(NamedTuple):
    """A rule on one step. In its methods, `i` is the place of a leaf, and `k` that of a slot."""

    slots: list[Slot]
    formula: Formula
    skip: Skip
    now: CountAndRows

    def on_all(
        self, i: _Place, g: Leaf, stored: list[Stored], block: RowIds | None
    ) -> tuple[jax.Array, list[Stored]]:
        """Steps every entry of a leaf, which under `lazy` is a `block` of its table."""
        g = map_values(widen, g)
        if is_sparse(g) and main_array(stored[0]).ndim < g.ndim:
            g = g.to_dense()
        gradient = dense(g, formats.decode(stored[0])) if is_sparse(g) else g

        new = []
        for k, (slot, old) in enumerate(zip(self.slots, stored, strict=True)):
            is_exact = formats.of(main_array(old).dtype).exact
            if is_sparse(g) and slot.linear and is_exact:
                new.append(self._add_rows(slot, formats.decode(old), g))
            else:
                new.append(self._advance(i, k, old, gradient, block))
        return self._direction(gradient, stored, new, addend=g), new

    def on_rows(
        self, i: _Place, g: IndexedSlices, stored: list[Stored]
    ) -> tuple[IndexedSlices, list[Stored]]:
        """Steps the touched rows of a rule that rests."""
        by_row = all(main_array(x).ndim < g.ndim for x in stored)
        if by_row and meshes.mesh_of(main_array(stored[0]), ids_of(g)).empty:
            # Each row's direction is its gradient times one number, so no row need be stored.
            merged = in_order(g)
            rms = root(squares_by_row(merged) / math.prod(view_of(g).row_shape))
            old, new, tables = self._write_rows(i, stored, rows_of(merged), rms)
            factors = self._direction(jnp.ones_like(rms), old, new)
            return scaled_by_row(merged, factors), tables

        def step(block: map_rows.Block, tables: list[Stored]) -> tuple[jax.Array, list[Stored]]:
            old, new, tables = self._write_rows(i, tables, block.rows, block.values)
            return self._direction(block.values, old, new), tables

        return map_rows.visit(step, g, main_array(stored[0]), stored)

    def _write_rows(
        self, i: _Place, tables: list[Stored], at: Rows, g: jax.Array
    ) -> tuple[list[Stored], list[Stored], list[Stored]]:
        """Returns each slot's old rows, its new rows, and its table with the new ones."""
        old = jax.tree.map(at.take, tables)
        new = []
        for k, table in enumerate(tables):
            block = RowIds.of(at, main_array(table).shape)
            new.append(self._advance(i, k, old[k], g, block))
        return old, new, jax.tree.map(at.put, tables, new)

    def _advance(
        self, i: _Place, k: int, old: Stored, g: jax.Array, block: RowIds | None
    ) -> Stored:
        array = main_array(old)
        if array.ndim != g.ndim:
            g = _rms(g, array)
        seed = self.now.seed(len(self.slots) * i + k, block)
        return formats.of(array.dtype).advance(self.slots[k], old, g, seed, self.skip)

    def _add_rows(self, slot: Slot, old: jax.Array, g: IndexedSlices) -> jax.Array:
        zero = jnp.zeros((), old.dtype)
        added = map_values(lambda x: slot.advance(zero, x), g)
        if self.skip.flag is not None:  # Skipping ahead of the scatter lets it work in place.
            added = zeroed_if(self.skip.flag, added)
        return added + self.skip.keep(slot.advance(old, zero), old)

    def _direction(
        self, g: jax.Array, old: list[Stored], new: list[Stored], addend: Leaf | None = None
    ) -> jax.Array:
        """Calls the formula on what is stored, so that XLA can update the state in place."""

        def value(slot: Slot, stored: Stored) -> jax.Array:
            x = formats.decode(stored)
            if x.ndim != g.ndim:
                x = jnp.expand_dims(x, tuple(range(x.ndim, g.ndim)))
            return x if slot.is_real else x.astype(jnp.promote_types(x.dtype, g.dtype))

        step = Step(
            gradient=g,
            old=tuple(map(value, self.slots, old)),
            new=tuple(map(value, self.slots, new)),
            addend=g if addend is None else addend,
        )
        return self.formula(step)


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


def _as_rows_of(name: str, g: Leaf, stored: list[Stored]) -> Leaf:
    """Returns a gradient by the rows for which its state has one number or one scale."""
    if not is_sparse(g):
        return g
    depth = min(x.ndim for x in jax.tree.leaves(stored))
    if main_array(stored[0]).ndim < g.ndim:
        stacked_tables.require_rows_of_state(name, g, depth, stacked_tables.ROW_WISE)
        return stacked_tables.as_rows_of_state(name, g, depth, stacked_tables.ROW_WISE)
    if view_of(g).depth > depth:
        return stacked_tables.as_rows_of_state(name, g, depth, stacked_tables.COARSE_SCALES)
    return g


def _can_visit_rows(g: IndexedSlices, stored: list[Stored]) -> bool:
    """False if the gradient is by column, while some state has one number a row."""
    return all(x.ndim > view_of(g).axis for x in jax.tree.leaves(stored))


def _by_leaf(grads: Leaves, field: Tree, row_depths: Sequence[int] | None) -> list[Stored]:
    """Returns a field of the state as a list, with its shapes checked."""
    if not isinstance(field, Quantized):
        return list(grads.of(field, row_depths=row_depths))
    as_floats = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), field.codes)
    grads.of(as_floats, row_depths=row_depths)
    return formats.paired(grads.matching(field.codes), grads.matching(field.scales))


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
