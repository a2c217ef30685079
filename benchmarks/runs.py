"""Each run of a case, in a process of its own, with an eye on what else the machine is doing."""

import ctypes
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

from benchmarks import compiling, dense, harness, recommender, sparse, tables
from benchmarks.harness import OURS

STEPS = dense.CASES | sparse.CASES | recommender.CASES | tables.CASES
ALLOCATORS = "kept", "default"
_ROUNDS, _TRIES = 4, 3
_BUSY = 0.15  # Cores that other work may take before a run counts as disturbed.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def time_step(name: str, runs: int, cache: str) -> dict[str, Any]:
    """By allocator and contender, the median seconds of each run."""
    found = {x: [_quietly(_one_run, name, x, cache) for _ in range(runs)] for x in ALLOCATORS}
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


def _quietly(fn: Callable[..., dict[str, Any]], *args: str) -> dict[str, Any]:
    """Calls `fn` in a new process, and again if that was disturbed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optaxx", "torch"])
    for _ in range(_TRIES):
        with ProcessPoolExecutor(1, context) as pool:
            result = pool.submit(fn, *args).result()
        if not result["disturbed"]:
            break
    return result


def _one_run(name: str, allocator: str, cache: str) -> dict[str, Any]:
    if allocator == "kept":  # Glibc then reuses freed memory, as tcmalloc and jemalloc do.
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            ctypes.CDLL(None).mallopt(option, value)
    jax.config.update("jax_compilation_cache_dir", cache)
    case = STEPS[name]()
    harness.check(case)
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
