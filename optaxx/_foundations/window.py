"""Writing rows of a state straight into their table.

`lazy` hands a rule only the touched rows of its state. If the rule writes its new rows to
the table at once, and goes on with rows read back from there, XLA needs no buffer for the
old ones. That nearly halves the step on a CPU.
"""

import dataclasses
from typing import NamedTuple

import jax

from optaxx._foundations import cpu, notes
from optaxx._foundations.memo import Memo
from optaxx._foundations.owned import Rows
from optaxx._foundations.types import T, Tree


@dataclasses.dataclass(frozen=True, eq=False)  # Not a tuple, so that it is a leaf of a tree.
class Window:
    """Some rows of a table of state."""

    table: jax.Array
    rows: Rows

    def read(self) -> jax.Array:
        return self.rows.take(self.table)

    def read_back(self, written: jax.Array) -> jax.Array:
        """The rows that were just written. An accelerator is better off keeping them."""
        if written.ndim == 1:  # So is a CPU, when each is one number.
            return written
        return cpu.on_one_cpu(lambda _: self.read(), lambda rows: rows, written)

    def write(self, new_rows: jax.Array) -> "Window":
        return Window(self.rows.put(self.table, new_rows), self.rows)


WEIGHTS = Memo[Window]("the window of a block of weights")


class _Offered(NamedTuple):
    fields: dict[str, Tree]


class _Written(NamedTuple):
    fields: dict[str, Tree]


def offer(state: T, windows: Tree) -> T:
    """Tells each state of ours which of its arrays are windows.

    `windows` is `state` with a `Window` in place of each array that was read from one.
    """

    def visit(x: Tree, mirror: Tree) -> Tree:
        if not (notes.is_ours(x) and notes.is_ours(mirror)):
            return x
        inside = notes.with_fields(x, map(offer, x, mirror))
        return notes.attach(inside, _Offered(dict(zip(x._fields, mirror, strict=True))))

    return jax.tree.map(visit, state, windows, is_leaf=notes.is_ours)


def offered(state: Tree, field: str) -> Tree:
    """A field of `state`, with a `Window` in place of each array that is one."""
    note = notes.read(state, _Offered)
    return note.fields[field] if note else getattr(state, field)


def report(new_state: T, old_state: Tree, fields: dict[str, Tree]) -> T:
    """Notes the windows that a rule has written, in trees like those fields of its state."""
    asked = notes.read(old_state, _Offered)
    return notes.attach(new_state, _Written(fields)) if asked else new_state


def reported(new_state: Tree) -> Tree:
    """`new_state`, with a `Window` in place of each array that is in its table already."""

    def visit(x: Tree) -> Tree:
        if not notes.is_ours(x):
            return x
        written = note.fields if (note := notes.read(x, _Written)) else {}
        fields = zip(x._fields, x, strict=True)
        return notes.rebuilt(x, (written[k] if k in written else reported(v) for k, v in fields))

    return jax.tree.map(visit, new_state, is_leaf=notes.is_ours)
