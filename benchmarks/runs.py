"""Each run of a case, in a process of its own, with an eye on what else the machine is doing."""

import functools
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import psutil

from benchmarks import (
    compiling,
    core,
    dense,
    harness,
    recommender,
    sparse,
    stacks,
    tables,
    transformer,
)
from benchmarks.harness import OURS

STEPS = (
    core.CASES
    | dense.CASES
    | sparse.CASES
    | recommender.CASES
    | tables.CASES
    | stacks.CASES
    | transformer.CASES
)
_KEEP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
ALLOCATORS = {"kept": _KEEP, "default": {}}
_ROUNDS, _TRIES = 4, 3
_BUSY = 0.15  # Cores that other work may take before a run counts as disturbed.


def time_step(name: str, runs: int, cache: str) -> dict[str, Any]:
    """By allocator and contender, the median seconds of each run."""
    found = {allocator: [] for allocator in ALLOCATORS}
    for allocator, some in found.items():
        for _ in range(runs):
            is_first = not any(found.values())
            some.append(
                _launcher(allocator).submit(_quietly, _one_run, name, cache, is_first).result()
            )
    first = found["kept"][0]
    return {
        "seconds": {
            allocator: {who: [run["seconds"][who] for run in some] for who in first["seconds"]}
            for allocator, some in found.items()
        },
        "scratch": first["scratch"],
        "disturbed": any(run["disturbed"] for some in found.values() for run in some),
    }


def time_compiling(name: str) -> dict[str, Any]:
    """By contender, the seconds and the peak bytes of one compilation."""
    return {who: _quietly(_one_compilation, name, who) for who in compiling.CASES[name]}


@functools.cache
def _launcher(allocator: str) -> ProcessPoolExecutor:
    """A process whose children have these settings. Glibc must read them before threads start."""
    launcher = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    launcher.submit(_set_environment, ALLOCATORS[allocator]).result()
    return launcher


def _set_environment(settings: dict[str, str]) -> None:
    os.environ.update(settings)


def _quietly(fn: Callable[..., dict[str, Any]], *args: str | bool) -> dict[str, Any]:
    """Calls `fn` in a new process, and again if that was disturbed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optaxx", "torch"])
    for _ in range(_TRIES):
        with ProcessPoolExecutor(1, context) as pool:
            result = pool.submit(fn, *args).result()
        if not result["disturbed"]:
            break
    return result


def _one_run(name: str, cache: str, is_first: bool) -> dict[str, Any]:
    jax.config.update("jax_compilation_cache_dir", cache)
    case = STEPS[name]()
    if is_first:
        harness.check(case)
    else:
        harness.warm_up(case)
    disturbed = watch()
    rounds = harness.measure(case.contenders, _ROUNDS)
    return {
        "seconds": {who: round(statistics.median(times), 7) for who, times in rounds.items()},
        "scratch": case.contenders[OURS].scratch / case.model_bytes,
        "disturbed": disturbed(),
    }


def _one_compilation(name: str, who: str) -> dict[str, Any]:
    disturbed, start = watch(), time.perf_counter()
    compiling.CASES[name][who]()
    return {
        "seconds": time.perf_counter() - start,
        "bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "disturbed": disturbed(),
    }


def watch() -> Callable[[], bool]:
    """Gives a function that says whether other work has had a share of our cores since now."""
    cores = os.sched_getaffinity(0)

    def others() -> float:
        times = [x for i, x in enumerate(psutil.cpu_times(percpu=True)) if i in cores]
        return sum(x.user + x.nice + x.system + x.steal for x in times) - time.process_time()

    before, start = others(), time.perf_counter()
    return lambda: others() - before > _BUSY * (time.perf_counter() - start)
