"""Times optaxx against its peers on JAX's default device, and prints Markdown tables."""

import argparse
import os
import platform
import re
import tempfile
from importlib.metadata import version

import jax

from benchmarks import chart, compiling, paddle_ops, pages, pytorch, records, report, runs
from optaxx._tables.kernels import kernel, library


def machine() -> str:
    packages = ["jax", "optax"] + ["torch"] * pytorch.AVAILABLE
    packages += ["fbgemm-gpu-cpu"] * pytorch.HAS_FBGEMM
    packages += ["paddlepaddle"] * paddle_ops.AVAILABLE
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    cores = len(os.sched_getaffinity(0))
    return f"{records.processor()}: {cores} cores, Python {platform.python_version()}, {versions}."


def publish() -> None:
    recorded = records.load()
    pages.update(report.PAGES, report.blocks(recorded))
    chart.save(pages.ROOT / "docs/performance.png", report.headline_ratios(recorded))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the matching cases only")
    parser.add_argument("--runs", type=int, default=3, help="processes for each allocator")
    parser.add_argument("--write", action="store_true", help="put the figures into the docs")
    args = parser.parse_args()
    steps, builds = (
        [name for name in cases if re.search(args.pattern, name, re.IGNORECASE)]
        for cases in (runs.STEPS, compiling.CASES)
    )
    if not steps + builds or args.runs < 1:
        parser.error(f"need a run, and a case of: {'; '.join(runs.STEPS | compiling.CASES)}")

    if args.write and jax.default_backend() == "cpu" and library.why_unavailable():
        parser.error(f"the docs' figures are those of the kernels. {library.why_unavailable()}")

    processor = records.processor()
    where = machine()
    results = {}
    print(where, kernel.in_use(), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        for names, run, table in (
            (steps, lambda name: runs.time_step(name, args.runs, cache), report.steps),
            (builds, runs.time_compiling, report.compilations),
        ):
            if names:
                print("\n" + table({}, []))
            for name in names:
                results[name] = run(name) | {"machine": where}
                rows = table({processor: results}, [name]).splitlines()[2:]
                print(*rows, sep="\n", flush=True)
                if args.write:
                    records.save(processor, results, runs.STEPS | compiling.CASES)
    if args.write:
        publish()


if __name__ == "__main__":
    main()
