"""The driver of every element-wise rule.

A rule gives its slots and its formula, for one dense leaf in float32 or wider. The driver does
the rest: trees, sparse gradients, skipped steps, and the format in which the slots are stored.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxx._foundations import cpu, norms, rows, storage, visits, window
from optaxx._foundations.dtypes import abs_square, root, widen
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.noise import Seed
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
from optaxx._foundations.states import Quantized
from optaxx._foundations.storage import Slot, Stored, entries
from optaxx._foundations.transform import Transformation, transformation
from optaxx._foundations.types import Tree
from optaxx._foundations.verdict import Verdict
from optaxx._foundations.window import Window


class Step(NamedTuple):
    """What a formula sees of one leaf. The slots' values are in the rule's order."""

    gradient: jax.Array
    old: tuple[jax.Array, ...]
    new: tuple[jax.Array, ...]
    addend: Leaf  # The gradient, still sparse if it came so, which is cheaper to add.


Formula = Callable[[Step], jax.Array]
_Home = Window | Quantized[Window]  # Where some rows of a slot came from.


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
    own_dtypes: Mapping[str, tuple[str, DTypeLike | None]] | None = None,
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
        own_dtypes: For a slot that has an argument of its own, as in optax, its name and value.
    """
    fresh = dict.fromkeys(slots, storage.requested(state_dtype))
    for name, (argument, dtype) in (own_dtypes or {}).items():
        if dtype is not None:
            fresh[name] = storage.requested(dtype, argument)

    def init(params: Tree) -> S:
        trees = {name: fresh[name].first(slot, params) for name, slot in slots.items()}
        return make_state(count=jnp.zeros((), jnp.int32), **trees)

    def update(updates: Tree, state: S, params: Tree = None, **extra: object) -> tuple[Tree, S]:
        grads, verdict = Leaves(updates, params), Verdict.of(state)
        count = optax.safe_increment(state.count)
        rule = _Rule(list(slots.values()), formula_at(count.astype(float)), verdict, count)
        for name, slot in slots.items():
            _check_shapes(grads, getattr(state, name), slot)
        stored = {name: _by_leaf(grads, getattr(state, name)) for name in slots}
        homes: dict[str, list[object]] = {
            name: [*_by_leaf(grads, window.offered(state, name))] for name in slots
        }

        out = []
        for i, g in enumerate(grads):
            before = [stored[name][i] for name in slots]
            offered = [_as_home(homes[name][i]) for name in slots]
            arrays = jax.tree.leaves(before)
            if rests and is_sparse(g) and (g.axis == 0 or all(x.ndim == g.ndim for x in arrays)):
                direction, after = rule.on_rows(i, g, before)
            else:
                direction, after, offered = rule.on_all(i, g, before, offered)
            out.append(direction)
            for name, x, home in zip(slots, after, offered, strict=True):
                stored[name][i], homes[name][i] = x, home or x

        def trees(leaves: Mapping[str, Sequence[object]]) -> dict[str, Tree]:
            return {name: _as_tree(grads, leaves[name], getattr(state, name)) for name in slots}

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
        self, i: int, g: Leaf, stored: list[Stored], homes: list[_Home | None]
    ) -> tuple[jax.Array, list[Stored], list[_Home | None]]:
        """Steps every entry. A slot whose home is a window is written to its table at once."""
        if is_sparse(g) and entries(stored[0]).ndim < g.ndim:
            g = map_values(widen, g).to_dense()
        gradient = dense(g, storage.decode(stored[0])) if is_sparse(g) else widen(g)
        after, homes = [], list(homes)
        for k, (slot, x, home) in enumerate(zip(self.slots, stored, homes, strict=True)):
            if slot.linear and storage.of(entries(x).dtype).exact and is_sparse(g):
                new = self._add_rows(slot, storage.decode(x), g)
            else:
                new = self._advance(i, k, x, gradient, home)
            if home is not None:
                homes[k], new = _written(home, new)
            after.append(new)
        return self._direction(gradient, stored, after, map_values(widen, g)), after, homes

    def on_rows(
        self, i: int, g: IndexedSlices, stored: list[Stored]
    ) -> tuple[IndexedSlices, list[Stored]]:
        """Steps the touched rows of a rule that rests."""
        by_row = all(entries(x).ndim < g.ndim for x in stored)
        large = 0 < g.indices.size < 4 * g.shape[0]  # A small table's sums take little room.
        if by_row and large and cpu.is_lone(g) and (bags := as_bags(g)):
            # Each row's direction is its gradient times one number, so the bags stay bags.
            ids, placed = bags.renumbered(g.shape[0])
            rms = root(placed.mean_squares(len(ids)))
            before, after, tables = self._write_rows(i, stored, Rows(ids, 0), rms)
            # Where slices cancel exactly, each times 1/eps would wipe out the weights' digits.
            factors = jnp.where(rms == 0, 0, self._direction(jnp.ones_like(rms), before, after))
            factors = rows.take(factors, placed.ids.T).T
            weights = factors if bags.weights is None else factors * bags.weights
            return from_bags(bags._replace(weights=weights), g.shape), tables

        def step(block: visits.Block, tables: list[Stored]) -> tuple[jax.Array, list[Stored]]:
            before, after, tables = self._write_rows(i, tables, *block)
            return self._direction(block.values, before, after), tables

        return visits.visit(step, g, entries(stored[0]), stored)

    def _write_rows(
        self, i: int, stored: list[Stored], at: Rows, g: jax.Array
    ) -> tuple[list[Stored], list[Stored], list[Stored]]:
        """Each slot's old rows, its new rows, and its table with those."""
        homes = jax.tree.map(lambda table: Window(table, at), stored)
        before, after = jax.tree.map(Window.read, homes), []
        for k, old in enumerate(before):
            homes[k], new = _written(homes[k], self._advance(i, k, old, g, homes[k]))
            after.append(new)
        return before, after, jax.tree.map(lambda home: home.table, homes)

    def _advance(self, i: int, k: int, stored: Stored, g: jax.Array, home: _Home | None) -> Stored:
        old = entries(stored)
        seed = Seed(self.count, len(self.slots) * i + k, next(iter(jax.tree.leaves(home)), None))
        g = g if old.ndim == g.ndim else _rms(g, old)
        return storage.of(old.dtype).advance(self.slots[k], stored, g, seed, self.verdict)

    def _add_rows(self, slot: Slot, old: jax.Array, g: IndexedSlices) -> jax.Array:
        # Skipping ahead of the scatter leaves it free to work in place.
        zero, skip = jnp.zeros((), old.dtype), self.verdict.skip
        added = map_values(lambda x: slot.advance(zero, x), g)
        added = added if skip is None else zeroed_if(skip, added)
        return added + self.verdict.keep(slot.advance(old, zero), old)

    def _direction(
        self, g: jax.Array, old: list[Stored], new: list[Stored], addend: Leaf | None = None
    ) -> jax.Array:
        """From what is stored, so that XLA can update the state in place."""

        def value(slot: Slot, stored: Stored) -> jax.Array:
            x = storage.decode(stored)
            x = x if x.ndim == g.ndim else jnp.expand_dims(x, tuple(range(1, g.ndim)))
            return x if slot.real else x.astype(jnp.promote_types(x.dtype, g.dtype))

        before, after = (tuple(map(value, self.slots, stored)) for stored in (old, new))
        return self.formula(Step(g, before, after, g if addend is None else addend))


def _check_shapes(grads: Leaves, field: Tree, slot: Slot) -> None:
    if isinstance(field, Quantized):
        field = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), field.codes)
    grads.of(field, by_row=slot.by_row)


def _by_leaf(grads: Leaves, field: Tree) -> list[Stored]:
    """A field of the state as a list, with the scales of each leaf next to its codes."""
    if not isinstance(field, Quantized):
        return cast(list[Stored], grads.objects(field))
    pairs = zip(*map(grads.objects, field), strict=True)
    return [cast(Stored, x) if scales is None else Quantized(x, scales) for x, scales in pairs]


def _as_tree(grads: Leaves, leaves: Sequence[object], field: Tree) -> Tree:
    """Undoes `_by_leaf`."""
    if not isinstance(field, Quantized):
        return grads.replace(leaves, field)
    pairs = [x if isinstance(x, Quantized) else (x, None) for x in leaves]
    return Quantized(*(grads.replace((x[n] for x in pairs), field[n]) for n in range(2)))


def _as_home(x: object) -> _Home | None:
    return cast(_Home, x) if isinstance(jax.tree.leaves(x)[0], Window) else None


def _written(home: _Home, new: Stored) -> tuple[_Home, Stored]:
    """The windows after a write, and the rows to go on with."""
    home = jax.tree.map(Window.write, home, new)
    return home, jax.tree.map(Window.read_back, home, new)


def _rms(g: jax.Array, slot: jax.Array) -> jax.Array:
    """The root mean square of each row."""
    squares = abs_square(g).mean(tuple(range(1, g.ndim)))
    return root(norms.over_columns(squares, slot, jax.lax.pmean))
