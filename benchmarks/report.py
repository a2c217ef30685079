"""The tables of the README and the manual, from the results of the runs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks import compiling, dense, pages, recommender, sparse, tables
from benchmarks.harness import OURS

PAGES = "README.md", "docs/performance.md"
Results = dict[str, dict[str, Any]]

_HEADLINES = {
    "Lazy Adam, on 4,096 ids of a 1M x 64 table": "Lazy Adam, Zipf ids",
    "Dense AdamW's result on that table, deferred": "Deferred AdamW, with catch_up",
    "Row-wise Adagrad, a whole step on 26 tables": "26 tables, 2,048 ids each",
    "The same with bags of 8 ids": "26 tables, 2,048 bags of 8 each",
    "Jagged bags, on one table": "3,000 jagged bags of about 15, 48 wide",
    "Float16: unscale, check, clip, AdamW, on 30M parameters": "Float16 step",
    "Bfloat16 AdamW with 2 bytes of state, beside float32": "Stochastic rounding, int8 state",
    "Muon": "Muon",
    "LAMB": "LAMB",
    "Plain AdamW": "AdamW",
}


def ratios(result: dict[str, Any]) -> dict[str, list[float]]:
    """Each peer's time over ours under each allocator: the median of the runs' own ratios."""
    both = result["seconds"].values()
    return {
        peer: [float(np.median(np.divide(x[peer], x[OURS]))) for x in both]
        for peer in result["seconds"]["kept"]
        if peer != OURS
    }


def blocks(results: Results) -> dict[str, str]:
    """The text of each marked place, from results for every case."""
    return {
        "machine": "\n\n".join(dict.fromkeys(x["machine"] for x in results.values())),
        "headlines": _headlines(results),
        "dense": steps(results, dense.CASES),
        "sparse": steps(results, sparse.CASES | recommender.CASES),
        "tables": steps(results, tables.CASES),
        "compiling": compilations(results, compiling.CASES),
    }


def steps(results: Results, names: Iterable[str]) -> str:
    def rows(name: str, result: dict[str, Any]) -> Iterator[list[str]]:
        kept = result["seconds"]["kept"]
        ours = [name + _flag(result), _milliseconds(kept[OURS]), f"{result['scratch']:.1%}"]
        for peer, both in ratios(result).items():
            yield [*ours, peer, _milliseconds(kept[peer]), *map(_times, both)]
            ours = [""] * 3
        if any(ours):
            yield [*ours, *[""] * 4]

    header = "Step", "ms", "Scratch", "Peer", "Its ms", "Memory kept", "Default malloc"
    return pages.table(header, (x for k in names for x in rows(k, results[k])), words=(0, 3))


def compilations(results: Results, names: Iterable[str]) -> str:
    def row(name: str) -> list[str]:
        ours, stock = results[name][OURS], results[name].get("optax")
        ratio = _times(stock["seconds"] / ours["seconds"]) + _flag(stock) if stock else ""
        return [name + _flag(ours), f"{ours['seconds']:.0f}", f"{ours['bytes'] / 1e9:.1f}", ratio]

    return pages.table(("Step", "Seconds", "Peak GB", "optax"), map(row, names))


def _headlines(results: Results) -> str:
    def row(title: str, name: str) -> list[str]:
        cells = {}
        for peer, both in ratios(results[name]).items():
            low, high = map(_times, sorted(both))
            label = "" if peer in ("optax", "PyTorch") else f" ({peer})"
            cells[peer] = (low if low == high else f"{low} to {high}") + label
        torch = next((x for peer, x in cells.items() if not peer.startswith("optax")), "")
        return [title + _flag(results[name]), cells.get("optax", ""), torch]

    return pages.table(("Step", "optax", "PyTorch"), (row(*x) for x in _HEADLINES.items()))


def _milliseconds(seconds: list[float]) -> str:
    median = np.median(seconds)
    digits = 0 if median > 0.1 else 1 if median > 0.01 else 2
    return f"{median * 1e3:,.{digits}f} ±{np.ptp(seconds) / 2 / median:.0%}"


def _times(ratio: float) -> str:
    text = f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x"
    return f"**{text}**" if ratio < 0.95 else text


def _flag(result: dict[str, Any]) -> str:
    return " (DISTURBED)" if result["disturbed"] else ""
