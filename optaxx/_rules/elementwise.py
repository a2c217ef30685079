"""The driver of every element-wise rule.

A rule gives its slots and its formula, for one dense leaf in float32 or wider. The driver does
the rest: trees, sparse gradients, skipped steps, and the format in which the slots are stored.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._foundations import norms, rows, storage, visits, window
from optaxx._foundations.dtypes import abs_square, root, shape_of, widen
from optaxx._foundations.duplicates import Repeats
from optaxx._foundations.leaves import Leaves, per_weight
from optaxx._foundations.merging import repeats_of
from optaxx._foundations.owned import Rows
from optaxx._foundations.slices import (
    IndexedSlices,
    Leaf,
    as_bags,
    dense,
    from_bags,
    is_sparse,
    map_values,
    zeroed_if,
)
from optaxx._foundations.transform import Transformation, transformation
from optaxx._foundations.types import Scalar, Tree
from optaxx._foundations.verdict import Verdict
from optaxx._foundations.window import Window


class Slot(NamedTuple):
    """One array of state for each weight."""

    advance: Callable[[jax.Array, jax.Array], jax.Array]  # From the old value and the gradient.
    real: bool = False  # Whether it is real for a complex weight.
    linear: bool = False  # Whether `advance` is. Then a sparse gradient is added by its rows.
    start: Scalar = 0.0
    by_row: bool = False  # One number for each row of a matrix. `advance` gets the row's RMS.


class Step(NamedTuple):
    """What a formula sees of one leaf. The slots' values are in the rule's order."""

    gradient: jax.Array
    old: tuple[jax.Array, ...]
    new: tuple[jax.Array, ...]
    addend: Leaf  # The gradient, still sparse if it came so, which is cheaper to add.


Formula = Callable[[Step], jax.Array]


class _Counted(Protocol):
    @property
    def count(self) -> jax.Array: ...


S = TypeVar("S", bound=_Counted)


def elementwise(
    make_state: Callable[..., S],
    slots: Mapping[str, Slot],
    formula_at: Callable[[jax.Array], Formula],
    state_dtype: DTypeLike | None,
    *,
    rests: bool = False,
) -> Transformation:
    """A transformation from a rule.

    Args:
        make_state: Takes `count` and each slot as keywords, as a state's type does.
        slots: The slots, by the name of their field.
        formula_at: Gives the formula of the direction for step `t`, which starts at 1. What
            depends on `t` alone is then computed once, and not for each leaf.
        state_dtype: The user's argument.
        rests: Whether a zero gradient leaves the slots as they are, and the direction is the
            gradient times a function of the slots. Then a sparse gradient stays sparse.
    """
    fresh = storage.requested(state_dtype)

    def init(params: Tree) -> S:
        def first(slot: Slot, w: jax.Array) -> jax.Array:
            x = fresh.first(w, slot.start, by_row=slot.by_row and len(shape_of(w)) > 1)
            return x.real if slot.real else x

        trees = {
            name: per_weight(functools.partial(first, slot), params) for name, slot in slots.items()
        }
        return make_state(count=jnp.zeros((), jnp.int32), **trees)

    def update(updates: Tree, state: S, params: Tree = None, **extra: object) -> tuple[Tree, S]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        count = optax.safe_increment(state.count)
        rule = _Rule(list(slots.values()), formula_at(count.astype(float)), verdict, count)
        stored = {name: grads.of(getattr(state, name), by_row=slots[name].by_row) for name in slots}
        homes = {name: grads.objects(window.offered(state, name)) for name in slots}

        out, repeats = [], repeats_of(list(grads)) if rests else []
        for i, g in enumerate(grads):
            before = [stored[name][i] for name in slots]
            offered = [
                home if isinstance(home := homes[name][i], Window) else None for name in slots
            ]
            if rests and is_sparse(g) and (g.axis == 0 or all(x.ndim == g.ndim for x in before)):
                direction, after = rule.on_rows(i, g, before, repeats[i])
            else:
                direction, after, offered = rule.on_all(i, g, before, offered)
            out.append(direction)
            for name, x, home in zip(slots, after, offered, strict=True):
                stored[name][i], homes[name][i] = x, home or x

        def trees(leaves: Mapping[str, list[jax.Array] | list[object]]) -> dict[str, Tree]:
            return {name: grads.replace(leaves[name], getattr(state, name)) for name in slots}

        new_state = verdict.vouch(make_state(count=count, **trees(stored)), *slots)
        return grads.replace(out), window.report(new_state, state, trees(homes))

    return transformation(init, update)


class _Rule(NamedTuple):
    """A rule on one step. Its methods take the place of a leaf, its gradient and its slots."""

    slots: list[Slot]
    formula: Formula
    verdict: Verdict
    count: jax.Array

    def on_all(
        self, i: int, g: Leaf, stored: list[jax.Array], homes: list[Window | None]
    ) -> tuple[jax.Array, list[jax.Array], list[Window | None]]:
        """Steps every entry. A slot that is a window is written to its table at once."""
        if is_sparse(g) and stored[0].ndim < g.ndim:
            g = map_values(widen, g).to_dense()
        gradient = dense(g, stored[0])
        after, homes = [], list(homes)
        for k, (slot, x, home) in enumerate(zip(self.slots, stored, homes, strict=True)):
            kept_as = storage.of(x.dtype)
            if slot.linear and kept_as.exact and is_sparse(g):
                new = self._add_rows(slot, kept_as.decode(x), g)
            else:
                new = self._advance(
                    i, k, x, gradient if x.ndim == gradient.ndim else _rms(gradient, x), home
                )
            if home:
                homes[k] = home = home.write(new)
                new = home.read_back(new)
            after.append(new)
        return self._direction(gradient, stored, after, map_values(widen, g)), after, homes

    def on_rows(
        self, i: int, g: IndexedSlices, stored: list[jax.Array], repeats: Repeats | None
    ) -> tuple[IndexedSlices, list[jax.Array]]:
        """Steps the touched rows of a rule that rests."""
        if repeats and (bags := as_bags(g)) and all(x.ndim < g.ndim for x in stored):
            # Each row's direction is its gradient times one number, so the bags stay bags.
            ids, placed = repeats[0], bags.renumbered(repeats)
            rms = root(placed.mean_squares(len(ids)))
            before, after, tables = self._write_rows(i, stored, Rows(ids, 0), rms)
            # Where slices cancel exactly, each times 1/eps would wipe out the weights' digits.
            factors = jnp.where(rms == 0, 0, self._direction(jnp.ones_like(rms), before, after))
            factors = rows.take(factors, placed.ids)
            weights = factors if bags.weights is None else factors * bags.weights
            return from_bags(bags._replace(weights=weights), g.shape), tables

        def step(block: visits.Block, tables: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            before, after, tables = self._write_rows(i, tables, *block)
            return self._direction(block.values, before, after), tables

        return visits.visit(step, g, stored[0], stored, repeats)

    def _write_rows(
        self, i: int, stored: list[jax.Array], at: Rows, g: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
        """Each slot's old rows, its new rows, and its table with those."""
        before, after, tables = [], [], []
        for k, table in enumerate(stored):
            home = Window(table, at)
            before.append(old := home.read())
            new = self._advance(i, k, old, g if old.ndim == g.ndim else _rms(g, old), home)
            home = home.write(new)
            after.append(home.read_back(new))
            tables.append(home.table)
        return before, after, tables

    def _advance(
        self, i: int, k: int, stored: jax.Array, g: jax.Array, rows_of: Window | None
    ) -> jax.Array:
        kept_as = storage.of(stored.dtype)
        new = self.slots[k].advance(kept_as.decode(stored), g)
        seed = storage.Seed(self.count, len(self.slots) * i + k, rows_of)
        return self.verdict.keep(kept_as.encode(new, seed), stored)

    def _add_rows(self, slot: Slot, old: jax.Array, g: IndexedSlices) -> jax.Array:
        # Skipping ahead of the scatter leaves it free to work in place.
        zero, skip = jnp.zeros((), old.dtype), self.verdict.skip
        added = map_values(lambda x: slot.advance(zero, x), g)
        added = added if skip is None else zeroed_if(skip, added)
        return added + self.verdict.keep(slot.advance(old, zero), old)

    def _direction(
        self, g: jax.Array, old: list[jax.Array], new: list[jax.Array], addend: Leaf | None = None
    ) -> jax.Array:
        """From what is stored, so that XLA can update the state in place."""

        def value(slot: Slot, stored: jax.Array) -> jax.Array:
            x = storage.of(stored.dtype).decode(stored)
            x = x if x.ndim == g.ndim else jnp.expand_dims(x, tuple(range(1, g.ndim)))
            return x if slot.real else x.astype(jnp.promote_types(x.dtype, g.dtype))

        before, after = (tuple(map(value, self.slots, stored)) for stored in (old, new))
        return self.formula(Step(g, before, after, g if addend is None else addend))


def _rms(g: jax.Array, slot: jax.Array) -> jax.Array:
    """The root mean square of each row."""
    return root(norms.over_columns(abs_square(g).mean(tuple(range(1, g.ndim))), slot))
