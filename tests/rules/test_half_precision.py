"""Faults that half precision causes elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

ADAPTIVE = [ox.adam, ox.adamax, ox.radam, ox.lamb]


@pytest.mark.parametrize("optimizer", ADAPTIVE)
@pytest.mark.parametrize("eps", [{}, {"eps": 0.0}])
def test_a_zero_float16_gradient_gives_no_nan(optimizer, eps):
    w = jnp.ones(3, jnp.float16)
    assert h.run(optimizer(**eps), w, [0 * w] * 7)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("clip", [ox.clip_by_global_norm, ox.clip_by_norm])
def test_clipping_does_not_overflow(clip):
    tx, g = clip(1.0), jnp.full(4, 200, jnp.float16)
    h.assert_close(tx.update(g, tx.init(g))[0], 0.5)


def test_the_norm_of_many_bfloat16_leaves():
    tx, g = ox.clip_by_global_norm(1.0), [jnp.ones((), jnp.bfloat16)] * 1000
    h.assert_close(ox.metrics(tx.update(g, tx.init(g))[1])["grad_norm"], 1000**0.5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(100_003,), (7, 11, 13, 17), (128, 64)])
def test_the_jitted_norm_of_a_large_leaf(shape, dtype):
    tx, g = ox.clip_by_global_norm(1.0), 300 * h.tree(0, dtype, {"g": shape})["g"]
    norm = jax.jit(lambda g: tx.update(g, tx.init(g))[1].grad_norm)
    h.assert_close(norm(g), np.linalg.norm(np.asarray(g, float).ravel()))
    for place in (0, -1):
        for bad in (np.inf, np.nan):
            np.testing.assert_equal(float(norm(g.at[(place,) * g.ndim].set(bad))), bad)


def test_lamb_moves_a_large_float16_layer():
    w = {name: jnp.full((768, 768), 0.5, jnp.float16) for name in "ab"}
    h.assert_close(h.run(ox.lamb(0.25), w, [w])[0], {"a": 0.375, "b": 0.375})


def test_bfloat16_weights_with_float32_gradients_run_under_scan():
    tx, params, grads = ox.adam(0.1), h.tree(0, jnp.bfloat16), h.gradients(3)
    (end, _), _ = jax.lax.scan(
        lambda c, g: (h.stepper(tx)(*c, g), None), (params, tx.init(params)), h.stack(grads)
    )
    h.assert_close(end, h.run(tx, params, grads)[0], 0, 0)


@pytest.mark.parametrize("optimizer", ADAPTIVE)
def test_an_injected_b2_that_rounded_to_one(optimizer):
    w = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(optimizer)().init(w)
    tx = optax.inject_hyperparams(optimizer, hyperparam_dtype=jnp.float32)(0.1, b2=1 - 1e-9)
    assert tx.init(w).hyperparams["b2"] == 1
    expected, _ = h.run(optimizer(0.1, b2=1 - 1e-9), jnp.ones(2), [w] * 4)
    h.assert_close(h.run(tx, jnp.ones(2), [w] * 4)[0], expected)


def constant_run(tx, g, steps, state=None):
    def step(state, _):
        return tx.update(g, state)[1], None

    return jax.lax.scan(step, tx.init(g) if state is None else state, length=steps)[0]


def test_bfloat16_state_tracks_adams_second_moment():
    tx = ox.scale_by_adam(state_dtype=jnp.bfloat16)
    state = None
    for done in range(2500, 10_001, 2500):
        state = constant_run(tx, jnp.ones(1000), 2500, state)
        assert state.nu.dtype == state.mu.dtype == jnp.bfloat16
        h.assert_close(np.asarray(state.nu, float).mean(), 1 - 0.999**done, 0.003)


def test_bfloat16_state_lets_adamaxs_norm_decay():
    tx, g = ox.scale_by_adamax(state_dtype=jnp.bfloat16), jnp.ones(4000)
    state = constant_run(tx, 1e-6 * g, 10_000, constant_run(tx, g, 1))
    exact = ox.scale_by_adamax()
    expected = constant_run(exact, 1e-6 * g, 10_000, constant_run(exact, g, 1))
    # Each entry wanders by about 20% over the run; the mean of 4,000, by 0.3%.
    h.assert_close(np.asarray(state.nu, float).mean(), expected.nu[0], 0.01, 0)


def test_stochastic_rounding_is_reproducible_and_keeps_what_is_exact():
    tx = ox.scale_by_momentum(0.0, state_dtype=jnp.bfloat16)
    g = jnp.array([0, -0.5, np.inf, -np.inf, np.nan] + [-1 - 2**-9] * 10_000)
    eager, jitted = (f(g, tx.init(g))[0] for f in (tx.update, jax.jit(tx.update)))
    np.testing.assert_array_equal(eager, jitted)
    np.testing.assert_array_equal(eager[:5], g[:5])
    assert set(eager[5:].tolist()) == {-1, -1 - 2**-7}
    assert abs((eager[5:] < -1).mean() - 0.25) < 0.015


@pytest.mark.parametrize(
    ("tx", "dtype", "slope"),
    [
        (ox.clip_by_global_norm(1e3), jnp.float16, 1.0),
        (ox.clip_by_norm(1e3), jnp.bfloat16, 1.0),
        (ox.sgd(0.5, 0.9, state_dtype=jnp.bfloat16), jnp.float32, -0.5),
    ],
)
def test_derivatives_pass_through_half_precision(tx, dtype, slope):
    g = jnp.ones((64, 128), dtype)
    f = jax.grad(lambda g: tx.update(g, tx.init(g), g)[0].sum())
    h.assert_close((f(g), jax.jit(f)(g)), (slope, slope))


def test_the_derivative_of_a_float16_norm():
    tx, g = ox.clip_by_global_norm(1.0), jnp.full((64, 64), 3, jnp.float16)
    slope = jax.jit(jax.grad(lambda g: tx.update(g, tx.init(g))[1].grad_norm))(g)
    h.assert_close(slope, 1 / 64)
