"""The result of `explain`, as data, as text and as HTML."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from optaxx._state.printing import aligned


class LinkRow(TypedDict):
    name: str
    depth: int
    size: float
    factor: float
    downhill: bool | None


class LeafRow(TypedDict):
    path: str
    gradient: float
    step: float
    weight: float
    step_to_weight: float
    zero: float
    not_finite: float


class _Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """See `explain`."""

    links: list[LinkRow]
    leaves: list[LeafRow]
    findings: list[str]

    def __repr__(self) -> str:
        tables = ["\n".join(aligned([titles, *rows], left=1)) for titles, rows in self._tables()]
        return "\n\n".join([*tables, *(textwrap.fill(x, 88) for x in self.findings)])

    def _repr_html_(self) -> str:
        # The colours are the page's own, or see-through, so they suit a light page and a dark one.
        note = "border-left:4px solid #d9822b;background:#d9822b22;padding:.4em .8em;max-width:48em"
        parts = [_as_html(table) for table in self._tables()]
        parts += [f'<p style="{note}">{html.escape(x)}</p>' for x in self.findings]
        # These classes keep a notebook from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _tables(self) -> list[_Table]:
        links = []
        for link in self.links:
            points = {True: "downhill", False: "uphill", None: "-"}[link["downhill"]]
            name = "  " * link["depth"] + _printable(link["name"])
            links.append([name, _size(link["size"]), _ratio(link["factor"]), points])

        leaves = []
        for leaf in self.leaves:
            sizes = map(_size, (leaf["gradient"], leaf["step"], leaf["weight"]))
            shares = map(_share, (leaf["zero"], leaf["not_finite"]))
            leaves.append(
                [_printable(leaf["path"]), *sizes, _ratio(leaf["step_to_weight"]), *shares]
            )

        leaf_titles = "leaf", "gradient", "step", "weight", "step/weight", "zero", "not finite"
        return [_Table(("link", "size", "factor", "points"), links), _Table(leaf_titles, leaves)]


def _as_html(table: _Table) -> str:
    def row(cells: Sequence[str], tag: str, style: str = "") -> str:
        out = []
        for place, cell in enumerate(cells):
            own = f"text-align:{'right' if place else 'left'};white-space:pre;padding:.15em .7em"
            out.append(f'<{tag} style="{own};{style}">{html.escape(cell)}</{tag}>')
        return f"<tr>{''.join(out)}</tr>"

    # A long table scrolls under its titles, so that the sentences below it stay in view.
    head = row(
        table.titles, "th", "position:sticky;top:0;background:#8884;backdrop-filter:blur(2em)"
    )
    body = "".join(row(cells, "td") for cells in table.rows)
    box = "max-height:26em;width:fit-content;max-width:100%;overflow:auto;margin:1em 0"
    return (
        f'<div style="{box};scrollbar-color:#8888 transparent">'
        '<table style="border-collapse:collapse;margin:0;font-variant-numeric:tabular-nums">'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def _size(x: float) -> str:
    return f"{x:.3g}"


def _ratio(x: float) -> str:
    return "-" if math.isnan(x) else _size(x)


def _share(x: float) -> str:
    return "-" if math.isnan(x) else "<1%" if 0 < x < 0.01 else f"{math.floor(100 * x)}%"
