"""Each false dependency saves something. Without it, the compiler's program is worse."""

import functools
import importlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from optaxx._tables.kernels import library
from tests import helpers as h

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        jax.default_backend() != "cpu" or jax.device_count() > 1, reason="needs a lone CPU device"
    ),
]
ROWS, WIDTH = 100_000, 16


def dense_step(tx, dtype=jnp.float32):
    params = [jax.ShapeDtypeStruct((512, 512), dtype)] * 8
    return h.compiled(h.stepper(tx), params, jax.eval_shape(tx.init, params), params)


def sparse_step(tx, activation=jnp.tanh):
    def step(table, state, ids):
        table, state = ox.catch_up(table, state, {"": ids})
        loss, grad = ox.sparse_value_and_grad(lambda t: activation(t[ids]).sum(), True)(table)
        return *h.stepper(tx)(table, state, grad), loss

    table = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)
    return h.compiled(step, table, jax.eval_shape(tx.init, table), jnp.arange(64))


def twins_step():
    """With one id, XLA turns the gather into a slice, which it readily repeats."""
    with mock.patch.object(library, "why_unavailable", lambda: "They are turned off."):
        params = {"table": jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)}
        grads = {"table": ox.IndexedSlices([7], jnp.ones((1, WIDTH)), (ROWS, WIDTH))}
        tx = ox.lazy(ox.adam())
        return h.compiled(h.stepper(tx), params, jax.eval_shape(tx.init, params), grads)


def backward_step(params, loss, tx):
    step = ox.step_in_backward(loss, tx, has_aux=True)
    return h.compiled(step, params, jax.eval_shape(tx.init, params))


def step_that_returns_a_layer():
    def loss(w):
        return jax.lax.scan(layer, jnp.ones((2, 128)), w)[0].sum(), w[3]

    return backward_step(jax.ShapeDtypeStruct((40, 128, 128), "float32"), loss, BY_LAYER)


def clipped_step_on_a_list():
    def loss(layers):
        return functools.reduce(lambda x, w: layer(x, w)[0], layers, jnp.ones((2, 128))).sum(), 0

    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.sgd(0.1))
    return backward_step([jax.ShapeDtypeStruct((128, 128), "float32")] * 16, loss, tx)


def layer(x, w):
    return jnp.tanh(x @ w), None


def without_waiting(never, x, replacing=None, stored=False):
    return x if replacing is None else jnp.broadcast_to(x, replacing.shape)


AVERAGED = ox.average_weights(ox.sgd(0.1), 0.9)
BY_LAYER = ox.per_layer(ox.adam(), True)
BITS_24 = ox.master_weights(ox.adam(), bits=24)
# By module: a program, and the cost that is to be lower.
USES = {
    "_backends.cpu": (twins_step, h.temporaries),
    "_monitoring.leaf_norms": (
        lambda: sparse_step(ox.track_leaf_norms(ox.sgd(0.1))),
        h.temporaries,
    ),
    "_precision.master": (lambda: dense_step(BITS_24, jnp.bfloat16), h.temporaries),
    "_rules.trust_ratio": (lambda: dense_step(ox.lamb()), h.temporaries),
    "_sparse.deferred.backlog": (lambda: sparse_step(ox.deferred_momentum(0.1)), h.temporaries),
    "_precision.storage.formats": (
        lambda: dense_step(ox.adam(state_dtype=jnp.int8)),
        h.temporaries,
    ),
    "_precision.storage.weight_average": (lambda: sparse_step(AVERAGED), h.temporaries),
    "_weights.averaging": (lambda: sparse_step(AVERAGED), h.temporaries),
    "_tables.arithmetic": (lambda: sparse_step(ox.sgd(0.1), lambda rows: rows), h.temporaries),
    "_steps.backward.passes": (step_that_returns_a_layer, h.temporaries),
    "_steps.backward.listed_layers": (clipped_step_on_a_list, h.temporaries),
}


@pytest.mark.parametrize("module", USES)
def test_a_false_dependency_saves_more_than_a_twentieth(module, monkeypatch):
    program, cost = USES[module]
    jax.clear_caches()
    with_it = cost(program())

    stub = types.SimpleNamespace(after=without_waiting, never_after=lambda _: False)
    monkeypatch.setattr(importlib.import_module(f"optaxx.{module}"), "scheduling", stub)
    jax.clear_caches()
    try:
        assert with_it < 0.95 * cost(program())
    finally:
        jax.clear_caches()


def test_these_are_all_the_false_dependencies():
    package = h.ROOT / "optaxx"
    users = [path for path in package.rglob("*.py") if "scheduling.after(" in path.read_text()]
    assert {".".join(x.relative_to(package).with_suffix("").parts) for x in users} == set(USES)
