"""Undoing a step that an overflow check has decided to skip.

To select between the old and the new state after the whole update makes XLA keep both. So
the check tells our rules its verdict, and they select as they write. The check then selects
whatever they did not vouch for, which includes all of stock optax's state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxx._foundations import notes
from optaxx._foundations.owned import Rows
from optaxx._foundations.types import Scalar, T, Tree


class Verdict(NamedTuple):
    """Whether this step is skipped. `skip` is `None` where there is no check."""

    skip: jax.Array | None = None
    told: Tree = None  # The state that this was attached to.

    @classmethod
    def of(cls, state: Tree) -> "Verdict":
        """The verdict that came with a state."""
        return notes.read(state, cls) or cls()

    def keep(self, new: jax.Array, old: Scalar) -> jax.Array:
        """`new`, or `old` if the step is skipped."""
        return new if self.skip is None or new is old else jnp.where(self.skip, old, new)

    def put(self, table: jax.Array, at: Rows, values: jax.Array) -> jax.Array:
        """`at.put`, unless the step is skipped. To `keep` a whole table would copy it."""
        return at.unless(self.skip).put(table, values)

    def vouch(self, new_state: T, *fields: str) -> T:
        """Notes that these fields were written with `keep` or `put`, and need no undoing."""
        return new_state if self.skip is None else notes.attach(new_state, _Kept(self.told, fields))

    def tell(self, state: T) -> T:
        """`state`, with this verdict on each state of ours in it."""

        def visit(x: Tree) -> Tree:
            if not notes.is_ours(x):
                return x
            return notes.attach(notes.rebuilt(x, map(self.tell, x)), Verdict(self.skip, x))

        return state if self.skip is None else jax.tree.map(visit, state, is_leaf=notes.is_ours)

    def undo(self, new_state: Tree, old_state: T) -> T:
        """`new_state`, or `old_state` if the step is skipped. No notes are left on it."""

        def visit(new: Tree, old: Tree) -> Tree:
            if notes.is_ours(new) and notes.is_ours(old):
                kept = notes.read(new, _Kept)
                done = kept.fields if kept and kept.told is old else ()
                fields = zip(new._fields, new, old, strict=True)
                return notes.rebuilt(
                    new, (a if k in done else self.undo(a, b) for k, a, b in fields)
                )
            if self.skip is None or new is old:
                return new
            old, new = jnp.asarray(old), jnp.asarray(new)
            return self.keep(new if new.dtype == old.dtype else new.astype(old.dtype), old)

        return jax.tree.map(visit, new_state, old_state, is_leaf=notes.is_ours)


class _Kept(NamedTuple):
    told: Tree
    fields: tuple[str, ...]
