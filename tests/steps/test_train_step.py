"""`train_step` is the step that an expert would write."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE

pytestmark = pytest.mark.jaxprs
IDS = jnp.array([[1, 5, 5], [7, 2, 1], [3, 3, 9]])
BUILDERS = [ox.train_step, ox.step_in_backward]


def loss(params, ids):
    wide = optax.tree.cast(params, jnp.float32)
    return jnp.mean(jnp.sin((wide["table"][ids] + wide["bias"][None]) @ wide["kernel"].T))


def by_hand(tx, *, defers=True):
    def step(params, state, ids):
        def scaled(params):
            value = loss(params, ids)
            return ox.scale_loss(value, state), value

        gradient = ox.sparse_value_and_grad(scaled, "table", has_aux=True)
        if defers:
            params, state = ox.catch_up(params, state, gradient(params)[1])
        (_, value), grads = gradient(params)
        return *h.stepper(tx)(params, state, grads), value

    return step


def three_steps(step, tx, params):
    step, state = jax.jit(step), tx.init(params)
    for ids in IDS:
        params, state, value, *_ = step(params, state, ids)
    return params, state, value


@pytest.mark.parametrize("row", TABLE)
def test_it_is_the_step_by_hand_for_every_transformation(row):
    entry = TABLE[row]
    tx, params = entry.make(entry.rate), h.tree(0, entry.dtype)
    actual = three_steps(ox.train_step(loss, tx, sparse="table"), tx, params)
    h.assert_close(actual, three_steps(by_hand(tx), tx, params))


CHAINS = {
    "adamw": ox.adamw(0.1),
    "lazy, scaled": ox.dynamic_loss_scale(
        optax.chain(ox.clip_by_global_norm(1), ox.lazy(ox.adam()))
    ),
    "deferred": ox.deferred_adam(0.1),
}


def costs(step, tx):
    params = h.tree(shapes={"table": (4096, 64), "bias": (64,), "kernel": (512, 64)})
    program = h.compiled(step, params, tx.init(params), IDS[0])
    analysis = program.cost_analysis()
    return analysis["flops"], analysis["bytes accessed"], h.temporaries(program)


@pytest.mark.parametrize("name", CHAINS)
def test_it_compiles_to_the_step_by_hand(name):
    tx = CHAINS[name]
    step = ox.train_step(loss, tx, sparse="table")
    assert costs(lambda *x: step(*x)[:3], tx) == costs(by_hand(tx, defers=name == "deferred"), tx)


def test_under_a_guard_the_norm_is_not_taken_twice():
    tx = CHAINS["lazy, scaled"]
    step = ox.train_step(loss, tx, sparse="table")
    np.testing.assert_allclose(costs(step, tx), costs(by_hand(tx, defers=False), tx), rtol=0.01)


@pytest.mark.parametrize("build", BUILDERS)
def test_the_value_and_the_norm_are_unscaled_and_leave_frozen_leaves_out(build):
    clipped = optax.chain(ox.clip_by_global_norm(1e-3), ox.sgd(0.1))
    tx, params = ox.train_only(ox.dynamic_loss_scale(clipped), "table|bias"), h.tree()
    step = jax.jit(build(loss, tx, sparse="table"))
    *_, value, norm = step(params, tx.init(params), IDS[0])
    expected, grads = jax.value_and_grad(loss)(params, IDS[0])
    h.assert_close((value, norm), (expected, optax.tree.norm((grads["table"], grads["bias"]))))


def test_a_stock_link_gets_the_unscaled_value():
    tx = ox.dynamic_loss_scale(optax.polyak_sgd(10.0))
    step = ox.train_step(lambda w: (w**2).sum(), tx)
    w = jnp.array([3.0, 4.0])
    h.assert_close(step(w, tx.init(w))[0], w - 25 / 100 * 2 * w)


def test_a_line_search_gets_the_function():
    tx, w = optax.lbfgs(), jnp.zeros(2)
    step = jax.jit(ox.train_step(lambda w, x: ((w - x) ** 2 * jnp.array([1, 100])).sum(), tx))
    state = tx.init(w)
    for _ in range(8):
        w, state, *_ = step(w, state, 3.0)
    h.assert_close(w, 3.0, 1e-4)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("make", [ox.adam, optax.adam])
def test_a_whole_equinox_model(build, make):
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 4, 1, key=key), eqx.nn.Dropout(0.25)])
    tx, arrays = make(0.1), eqx.filter(model, eqx.is_inexact_array)

    def fun(model, x):
        return model(x, key=key).sum()

    new, *_ = eqx.filter_jit(build(fun, tx))(model, tx.init(arrays), jnp.ones(3))
    updates, _ = tx.update(eqx.filter_grad(fun)(model, jnp.ones(3)), tx.init(arrays), arrays)
    assert eqx.tree_equal(new, eqx.apply_updates(model, updates), atol=1e-6)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("has_an_nnx_optimizer", [False, True])
def test_an_nnx_model(build, has_an_nnx_optimizer):
    model, tx = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), ox.dynamic_loss_scale(ox.adam(0.1))
    graph, params = nnx.split(nnx.clone(model))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = optimizer.opt_state if has_an_nnx_optimizer else tx.init(params)
    step = jax.jit(build(lambda p, x: nnx.merge(graph, p)(x).sum(), tx))
    new = step(params, state, jnp.ones(3))[:2]
    chex.assert_trees_all_equal_structs(new, (params, state))

    optimizer.update(model, nnx.grad(lambda m: 2**14 * m(jnp.ones(3)).sum())(model))
    expected = nnx.state(model), optimizer.opt_state
    h.assert_close(jax.tree.leaves(new), jax.tree.leaves(expected))


def test_leaves_that_are_not_floats_stay():
    params, tx = {"w": jnp.ones(2), "ids": jnp.array([1, 1])}, ox.sgd(1.0, 0.9)
    new, *_ = jax.jit(ox.train_step(lambda p: p["w"][p["ids"]].sum(), tx))(params, tx.init(params))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(new)) == {"w": [1, -1], "ids": [1, 1]}


@pytest.mark.parametrize("build", BUILDERS)
def test_misuse_is_named(build):
    tx, params = ox.lazy(ox.adam()), h.tree()
    arguments = params, tx.init(params), IDS[0]
    with pytest.raises(ValueError, match="sparse= of train_step"):
        build(loss, tx)(*arguments)
    with pytest.raises(TypeError, match="has_aux is False"):
        build(lambda *x: (loss(*x), 1.0), tx)(*arguments)
    with pytest.raises(TypeError, match="has_aux is True"):
        build(loss, tx, has_aux=True)(*arguments)
    with pytest.raises(TypeError, match="tx must be a gradient transformation"):
        build(tx, loss)
