"""Settings for the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import HealthCheck, Phase, settings
from jax.experimental.compilation_cache import compilation_cache

import optaxx

# Tests spend their time compiling. This spares LLVM's passes, and none of XLA's own.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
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


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Many tests build the same program from new closures. Each worker has its own cache."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("compiled")))
    compilation_cache.reset_cache()  # Collecting the tests has already compiled, without one.


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, optaxx=optaxx)
    with jnp.printoptions(precision=4):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def full_speed(monkeypatch):
    """Lets a child process that does real training optimise its code."""
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].partition(" ")[2])
