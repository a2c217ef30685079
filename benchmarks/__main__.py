"""Times optaxx against its peers on JAX's default device, and prints a Markdown table."""

import argparse
import re
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

from benchmarks import chart, dense, harness, pytorch, recommender, sparse, tables
from benchmarks.chart import Ratios

CASES = dense.CASES | sparse.CASES | recommender.CASES | tables.CASES


def row(name: str, case: harness.Case, rounds: int, bandwidth: float) -> tuple[str, Ratios]:
    slow = name.startswith("Compile")  # A round takes up to two minutes.
    times = harness.measure(case.contenders, *((1, 0) if slow else (rounds, 1)))
    ours = np.array(times.pop("optaxx"))
    low, median, high = np.percentile(ours, [25, 50, 75])
    ratios = {peer: float(np.median(t / ours)) for peer, t in times.items()}
    used = case.contenders["optaxx"].temporaries
    cells = [
        name,
        f"{median * 1e3:,.{0 if median > 0.1 else 1 if median > 0.01 else 2}f}",
        "" if slow else f"{(high - low) / median:.0%}",
        "" if used is None else f"{used / case.model_bytes:.1%}",
        f"{case.floor_bytes / median / bandwidth:.0%}" if case.floor_bytes else "",
        ", ".join(f"{peer} {x:.{2 if x < 10 else 0}f}x" for peer, x in ratios.items()),
    ]
    return f"| {' | '.join(cells)} |", ratios


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the matching cases only")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument("--chart", type=Path, help="draw the ratios (needs matplotlib)")
    args = parser.parse_args()
    names = [name for name in CASES if re.search(args.pattern, name, re.IGNORECASE)]
    if not names or args.rounds < 1:
        parser.error(f"need at least one round, and one case of: {'; '.join(CASES)}")

    packages = (
        ["jax", "optax"] + ["torch"] * pytorch.AVAILABLE + ["fbgemm-gpu-cpu"] * pytorch.HAS_FBGEMM
    )
    packages += pytorch.EIGHT_BIT
    bandwidth = harness.bandwidth()
    print(
        f"{jax.devices()[0].device_kind}, {bandwidth / 1e9:.0f} GB/s;",
        ", ".join(f"{package} {version(package)}" for package in packages),
        end="\n\n" if pytorch.AVAILABLE else "; PyTorch is absent, or cannot use this device\n\n",
    )
    print("| Step | ms | Spread | Temporaries | Bandwidth | Peer's time over ours |")
    print("|---|--:|--:|--:|--:|---|")
    results = {}
    for name in names:
        line, results[name] = row(name, CASES[name](), args.rounds, bandwidth)
        print(line, flush=True)
    if args.chart:
        chart.save(args.chart, results)


if __name__ == "__main__":
    main()
