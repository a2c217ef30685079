"""Compiles the benchmark's steps for an H100 and a TPU v5e, and prints Markdown tables."""

import argparse
import re
from importlib.metadata import version

from benchmarks.accelerators import counts, pods, steps, targets


def table(target: str, pairs: dict[str, steps.Pair], *, dense: bool) -> str:
    columns = {"Kernels": lambda c: str(c.kernels)}
    if dense:  # A gather or a scatter has the whole table as its operand, but reads little of it.
        columns["Bytes a parameter"] = lambda c: f"{c.bytes_moved / steps.size(steps.MODEL):.1f}"
    columns["Scratch, MB"] = lambda c: f"{c.scratch / 1e6:,.1f}"
    if target == targets.TPU:
        columns["Cycles, millions"] = lambda c: f"{c.cycles / 1e6:.2f}"
    lines = [f"| {target} | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for name, pair in pairs.items():
        both = [counts.count(compile_for(target)) for compile_for in pair]
        cells = (" / ".join(map(cell, both)) for cell in columns.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="compile the matching steps only")
    pattern = parser.parse_args().pattern
    packages = ["jax", "optax"] + ["libtpu"] * targets.HAS_TPU
    print(", ".join(f"{name} {version(name)}" for name in packages), end=". ")
    print(f"Each cell is optaxx / optax. The model has {steps.size(steps.MODEL):,} weights.")
    for group in (steps.DENSE, steps.SPARSE):
        chosen = {name: pair for name, pair in group.items() if re.search(pattern, name, re.I)}
        for target in targets.TARGETS if chosen else ():
            print("\n" + table(target, chosen, dense=group is steps.DENSE), flush=True)
    if not targets.HAS_TPU:
        print("\nlibtpu is not installed, so nothing was compiled for a TPU.")
    elif re.search(pattern, "pod", re.I):
        print("\n" + pods.report(), flush=True)


if __name__ == "__main__":
    main()
