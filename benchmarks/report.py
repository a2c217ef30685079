"""The tables of the README and the manual, from the results of the runs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks import (
    compiling,
    core,
    dense,
    pages,
    recommender,
    sparse,
    stacks,
    tables,
    transformer,
)
from benchmarks.harness import OURS
from benchmarks.records import Results

PAGES = "README.md", "docs/performance.md"
ByProcessor = dict[str, Results]

HEADLINES = {
    "Adamax, on 30M weights": "Adamax",
    "Sparse momentum, on 4,096 rows of a table of a million": "Sparse momentum",
    "The same with Nesterov and L2 decay": "Sparse momentum, Nesterov and L2",
    "The core chain, on those weights and that table": "The core chain",
    "Lazy Adam on that table": "Lazy Adam, Zipf ids",
    "AdamW on that table, with the idle rows' steps put off": "Deferred AdamW, with catch_up",
    "AdamW with a loss scale and a clip, on 30M weights": "Float16 step",
    "The same on odd shapes": "Float16 step, odd shapes",
    "The same on convolutions": "Float16 step, convolutions",
    "LAMB": "LAMB",
    "Plain AdamW": "AdamW",
    "AdamW with 3 bytes of state in place of 8": "24-bit weights, int8 state",
}
_PEERS = "optax", "PyTorch", "Paddle"


def ratios(result: dict[str, Any]) -> dict[str, list[float]]:
    """Each peer's time over ours under each allocator: the median of the runs' own ratios."""
    both = result["seconds"].values()
    return {
        peer: [float(np.median(np.divide(x[peer], x[OURS]))) for x in both]
        for peer in result["seconds"]["kept"]
        if peer != OURS
    }


def all_ratios(recorded: ByProcessor, name: str) -> dict[str, list[float]]:
    """Returns one step's ratios by peer, from every processor and allocator."""
    found: dict[str, list[float]] = {}
    for _, result in _measured(recorded, name):
        for peer, both in ratios(result).items():
            found.setdefault(peer, []).extend(both)
    return found


def blocks(recorded: ByProcessor) -> dict[str, str]:
    """Returns the text of each marked place."""
    machines = [result["machine"] for results in recorded.values() for result in results.values()]
    return {
        "machine": "\n".join(f"- {machine}" for machine in dict.fromkeys(machines)),
        "headlines": _headlines(recorded),
        "core": steps(recorded, core.CASES),
        "dense": steps(recorded, dense.CASES),
        "sparse": steps(recorded, sparse.CASES | recommender.CASES),
        "tables": steps(recorded, tables.CASES),
        "stacks": steps(recorded, stacks.CASES),
        "transformer": steps(recorded, transformer.CASES),
        "compiling": compilations(recorded, compiling.CASES),
    }


def steps(recorded: ByProcessor, names: Iterable[str]) -> str:
    """Returns a table with a row for each step and processor."""
    rows = []
    for name in names:
        for processor, result in _measured(recorded, name):
            peers = []
            for peer, both in ratios(result).items():
                ends = dict.fromkeys(map(_times, sorted(both)))
                peers.append(f"{peer} {' to '.join(ends)}")
            milliseconds = _milliseconds(result["seconds"]["kept"][OURS])
            scratch = f"{result['scratch']:.0%}"
            title = _title(name, processor, recorded) + _flag(result)
            rows.append([title, milliseconds, scratch, "; ".join(peers)])
    return pages.table(("Step", "ms", "Scratch", "Times faster than"), rows, (0, 3))


def compilations(recorded: ByProcessor, names: Iterable[str]) -> str:
    """Returns a table with a row for each compilation and processor."""
    rows = []
    for name in names:
        for processor, result in _measured(recorded, name):
            ours = result[OURS]
            ratio = ""
            if "optax" in result:
                stock = result["optax"]
                ratio = _times(stock["seconds"] / ours["seconds"]) + _flag(stock)
            seconds = f"{ours['seconds']:.1f}"
            gigabytes = f"{ours['bytes'] / 1e9:.1f}"
            title = _title(name, processor, recorded) + _flag(ours)
            rows.append([title, seconds, gigabytes, ratio])
    return pages.table(("Step", "Seconds", "Peak GB", "Times faster than optax"), rows)


def headline_ratios(recorded: ByProcessor) -> dict[str, dict[str, float]]:
    """Returns the lowest ratio that any processor and allocator gave, by title and by peer."""
    lowest = {}
    for title, name in HEADLINES.items():
        found = all_ratios(recorded, name)
        lowest[title] = {peer: min(found[peer]) for peer in _PEERS if peer in found}
    return lowest


def _headlines(recorded: ByProcessor) -> str:
    rows = []
    for title, lowest in headline_ratios(recorded).items():
        flag = max(_flag(result) for _, result in _measured(recorded, HEADLINES[title]))
        cells = [_times(lowest[peer]) if peer in lowest else "" for peer in _PEERS]
        rows.append([title + flag, *cells])
    return pages.table(("Step", *(f"Than {peer}" for peer in _PEERS)), rows)


def _measured(recorded: ByProcessor, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each processor that has run a case, with its result."""
    for processor, results in recorded.items():
        if name in results:
            yield processor, results[name]


def _title(name: str, processor: str, recorded: ByProcessor) -> str:
    return name if len(recorded) == 1 else f"{name} ({processor})"


def _milliseconds(seconds: list[float]) -> str:
    median = np.median(seconds)
    digits = 0 if median > 0.1 else 1 if median > 0.01 else 2
    return f"{median * 1e3:,.{digits}f} ±{np.ptp(seconds) / 2 / median:.0%}"


def _times(ratio: float) -> str:
    text = f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x"
    return f"**{text}**" if ratio < 0.95 else text


def _flag(result: dict[str, Any]) -> str:
    return " (DISTURBED)" if result["disturbed"] else ""
