"""Markdown tables, and their places in the README and the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]


def table(header: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[int] = (0,)) -> str:
    """The columns in `words` are set to the left, and the others to the right."""
    rule = "".join("---|" if i in words else "--:|" for i in range(len(header)))
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, f"|{rule}", *body])


def filled(page: str, blocks: dict[str, str]) -> str:
    """`page`, with each of the blocks that it has between `<!-- name -->` and `<!-- end -->`."""

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- {name} -->\n\n{blocks[name]}\n\n<!-- end -->" if name in blocks else found[0]

    return re.sub(r"<!-- (.+?) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


def write(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)


def update(names: Iterable[str], blocks: dict[str, str]) -> None:
    for name in names:
        write(ROOT / name, filled((ROOT / name).read_text(), blocks))
