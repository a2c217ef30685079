"""Telling a rule which table some rows of its state came from, so that it writes them back at once.

`lazy` hands a rule only the batch's rows of its state, and writes the new ones back. If the rule
writes them itself, and goes on with rows read back from the table, XLA needs no buffer for the old
ones. That nearly halves the step on a CPU.
"""

import jax

from optaxx._backends import cpu
from optaxx._hints.carrier import Hint
from optaxx._tables.sharded_rows import Rows


class Window:
    """Some rows of a table of state."""

    def __init__(self, table: jax.Array, at: Rows) -> None:
        self._table, self._at = table, at
        self._written: tuple[jax.Array, jax.Array] | None = None  # New rows, and their table.

    def read(self) -> jax.Array:
        return self._at.take(self._table)

    def write(self, rows: jax.Array) -> jax.Array:
        """Writes new rows now, and returns the array to go on with."""
        table = self._at.put(self._table, rows)
        if rows.ndim > 1:  # An accelerator is better off keeping them. So is a CPU, for scalars.
            rows = cpu.on_one_cpu(lambda _: self._at.take(table), lambda rows: rows, rows)
        self._written = rows, table
        return rows

    def table_with(self, rows: jax.Array) -> jax.Array:
        """The table with these rows. If `write` returned them, they are in it already."""
        if self._written and self._written[0] is rows:
            return self._written[1]
        return self._at.put(self._table, rows)


WINDOWS = Hint[Window]("the table that some rows came from", answered=True)


def write_through(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new`, which is first written to the table that `old` was read from, if that is known."""
    return window.write(new) if (window := WINDOWS.get(old)) else new
