"""Settings for the tests and the doctests."""

import collections
import gc
import math
import os
import sys
import types
import zlib
from importlib.machinery import ModuleSpec

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import HealthCheck, Phase, settings
from jax.experimental.compilation_cache import compilation_cache

_QUICK_CASES = 2

# Tests spend their time compiling. These flags spare work in making machine code, and leave XLA's
# optimised program as it is. The last one does not, so `helpers.compiled` turns it back on.
_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
_USERS_FLAGS = os.environ.get("XLA_FLAGS", "")
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, _USERS_FLAGS])
# Glibc then reuses large blocks, rather than have the system clear new pages for each. It reads
# these when a process starts, so they reach the workers and the programs that the tests run.
os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32))
# On a GPU, the first worker would otherwise take most of the memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would compile for minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kernels", help="another build of the native kernels, or 'none' for twins")


def pytest_configure(config):
    if jax.default_backend() != "cpu":  # A GPU rounds the factors of a matrix product by default.
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
        jax.config.update("jax_default_matmul_precision", "highest")

    # Importing optaxx loads its kernels, so this file does that only after the choice is made.
    choice = config.getoption("--kernels")
    if choice:
        name = "optaxx._tables.kernels._rows"
        origin = None if choice == "none" else choice
        sys.modules[name] = types.SimpleNamespace(__spec__=ModuleSpec(name, None, origin=origin))
        from optaxx._tables.kernels import library

        assert library.path() == origin
        assert (library.why_unavailable() is None) == (origin is not None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks all but a few cases of each test as `thorough`. Each test starts from another case."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    for name, cases in tests.items():
        stride = math.ceil(len(cases) / _QUICK_CASES)
        first = zlib.crc32(name.encode()) % stride
        for place, item in enumerate(cases):
            if place % stride != first:
                item.add_marker("thorough")


def pytest_sessionstart(session):
    """Many tests build the same program from new closures. All workers and runs share a cache.

    A worker may meet an entry that another is still writing. JAX then warns, and compiles.
    """
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(session.config.rootpath / ".pytest_cache" / "compiled"))


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    import optaxx

    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, optaxx=optaxx)
    with jnp.printoptions(precision=4):
        yield


@pytest.fixture
def native_kernels():
    """Skips a test of what only the native kernels do."""
    from optaxx._tables.kernels import library

    if jax.default_backend() != "cpu":
        pytest.skip("The native kernels are for a CPU.")
    if reason := library.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def full_speed(monkeypatch):
    """Lets a child process that does real training optimise its code."""
    monkeypatch.setenv("XLA_FLAGS", " ".join([*_FLAGS[1:], _USERS_FLAGS]))
