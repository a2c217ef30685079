"""Telling the rules that a step is skipped, so that they keep their old state as they write.

A guard could select between the old and the new state after the whole update. But XLA would then
keep both, and copy every table. So our rules select as they write, and say which fields they have
handled. The guard selects the rest, which includes all of stock optax's state:

    with Skip(flag).told_to(state) as undo:         # In the guard.
        updates, new_state = inner.update(grads, state)
    new_state = undo(new_state)

    skip = Skip.of(state)                           # In a rule.
    return skip.handled(State(count + 1, skip.keep(new_mu, state.mu)), "mu")
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from optaxx._dtypes import same_kind
from optaxx._state import search
from optaxx._state.base import is_ours
from optaxx._state.hints import Hint
from optaxx._tables.sharded_rows import Rows
from optaxx._types import Scalar, T, Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Skip:
    """Whether this step is skipped. `flag` is `None` where no guard has said."""

    flag: jax.Array | None = None
    _state: Tree = None  # The state that this was told to.
    # The arrays that need no undoing, by `id`, each with the old array that it falls back to.
    _handled: dict[int, tuple[object, object]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(state: Tree) -> "Skip":
        """Returns what a guard around has said to the transformation that has this state."""
        return SKIPS.get(state) or Skip()

    def keep(self, new: jax.Array, old: Scalar) -> jax.Array:
        """Returns `new`, or `old` if the step is skipped."""
        return new if self.flag is None or new is old else jnp.where(self.flag, old, new)

    def put(self, table: jax.Array, at: Rows, values: jax.Array) -> jax.Array:
        """Writes the rows, unless the step is skipped. To `keep` a whole table would copy it."""
        return at.unless(self.flag).put(table, values)

    def handled(self, new_state: T, *fields: str) -> T:
        """Answers that these fields were written with `keep` or `put`, and need no undoing."""
        if self.flag is None:
            return new_state
        for field in fields:
            new_arrays = jax.tree.leaves(getattr(new_state, field))
            old_arrays = jax.tree.leaves(getattr(self._state, field))
            for new, old in zip(new_arrays, old_arrays, strict=True):
                self._handled[id(new)] = new, old
        return new_state

    @contextlib.contextmanager
    def told_to(self, state: T) -> Iterator[Callable[[Tree], T]]:
        """Tells each state of ours in `state`. Gives the function that undoes what they do not."""
        shared = Skip(self.flag)  # Its copies all answer into the same dictionary.
        facts = []
        if self.flag is not None:
            for node, _ in search.walk(state):
                if is_ours(node):
                    facts.append((node, dataclasses.replace(shared, _state=node)))
        with SKIPS.holding(facts):
            yield lambda new_state: shared.undo(new_state, state)

    def undo(self, new_state: Tree, old_state: T) -> T:
        """Returns `new_state`, or `old_state` if the step is skipped."""

        def select(new: jax.Array, old: jax.Array) -> jax.Array:
            _, fallback = self._handled.get(id(new), (None, None))
            if self.flag is None or new is old or fallback is old:
                return new
            old = jnp.asarray(old)
            new = jnp.asarray(new)
            # State that is narrow by request stays so. A `0` that has become a float must not.
            narrowed = new.dtype != old.dtype and same_kind(new, old)
            return self.keep(new.astype(old.dtype) if narrowed else new, old)

        return jax.tree.map(select, new_state, old_state)


SKIPS = Hint[Skip]("whether the step is skipped", answered=True)
