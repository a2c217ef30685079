"""Times optaxx against its peers on JAX's default device, and prints Markdown tables."""

import argparse
import json
import os
import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import chart, compiling, pages, pytorch, report, runs

RESULTS = Path(__file__).with_name("results.json")


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    packages = ["jax", "optax"] + ["torch"] * pytorch.AVAILABLE
    packages += ["fbgemm-gpu-cpu"] * pytorch.HAS_FBGEMM
    device = cores if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"Measured on {device}, with Python {platform.python_version()}, {versions}."


def record(results: report.Results) -> None:
    """Cases that were not run keep their earlier results."""
    known = json.loads(RESULTS.read_text()) | results
    names = (name for name in runs.STEPS | compiling.CASES if name in known)
    lines = (f"{json.dumps(name)}: {json.dumps(known[name])}" for name in names)
    pages.write(RESULTS, "{\n" + ",\n".join(lines) + "\n}\n")


def publish() -> None:
    results = json.loads(RESULTS.read_text())
    pages.update(report.PAGES, report.blocks(results))
    ratios = {name: report.ratios(results[name]) for name in runs.STEPS}
    chart.save(pages.ROOT / "docs/performance.png", ratios)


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

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
    where, results = machine(), {}
    print(where, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        for names, run, table in (
            (steps, lambda name: runs.time_step(name, args.runs, cache), report.steps),
            (builds, runs.time_compiling, report.compilations),
        ):
            if names:
                print("\n" + table(results, []))
            for name in names:
                results[name] = run(name) | {"machine": where}
                print(*table(results, [name]).splitlines()[2:], sep="\n", flush=True)
                if args.write:
                    record(results)
    if args.write:
        publish()


if __name__ == "__main__":
    main()
