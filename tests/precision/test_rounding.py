"""Weights with one more byte, or with none."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

MASTER_24 = functools.partial(ox.master_weights, bits=24)
halves = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
wrappers = pytest.mark.parametrize("wrap", [MASTER_24, ox.stochastic_rounding])


def repeat(tx, w, g, steps):
    def step(carry, _):
        return h.stepper(tx)(*carry, g), None

    return jax.lax.scan(step, (w, tx.init(w)), length=steps)[0]


def every_value(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = np.nan_to_num(x.astype(np.float32), nan=0, posinf=np.inf, neginf=-np.inf)
    return jnp.asarray(x[abs(wide) > 2.0**-100])


@halves
@wrappers
@pytest.mark.parametrize("start", [1.0, -0.3, 2.0**-14, 1e-6])  # Float16's subnormals too.
def test_steps_far_below_the_last_digit_add_up(wrap, dtype, start):
    w = jnp.full(16384, start, dtype)
    digit = abs(float(jnp.nextafter(w[0], jnp.zeros((), dtype))) - float(w[0]))
    end = ox.get_master_weights(*repeat(wrap(optax.sgd(digit / 1024)), w, jnp.ones(16384), 1024))
    assert (float(w[0]) - np.mean(end, dtype=float)) / digit == pytest.approx(1, abs=0.05)


@halves
@wrappers
def test_a_step_of_zero_changes_no_value(wrap, dtype):
    w = every_value(dtype)
    end, state = repeat(wrap(ox.sgd(0.0)), w, jnp.ones(w.shape), 3)
    chex.assert_trees_all_equal(end, w, strict=True)
    chex.assert_trees_all_equal(ox.get_master_weights(end, state), w.astype(jnp.float32))


@halves
def test_stochastic_rounding_gives_a_neighbour_of_the_exact_result(dtype):
    w, g = (h.tree(i, shapes={"w": (9999,)})["w"] for i in range(2))
    w, exact = w.astype(dtype), w.astype(dtype).astype(jnp.float32) - g
    end = h.run(ox.stochastic_rounding(ox.sgd(1.0)), w, [g])[0]
    nearest = exact.astype(dtype)
    other = jnp.nextafter(nearest, jnp.where(exact > nearest, jnp.inf, -jnp.inf).astype(dtype))
    assert ((end == nearest) | (end == other)).all()
    assert (end == nearest).mean() == pytest.approx(0.75, abs=0.02)


@halves
@pytest.mark.parametrize("inner", [ox.lamb(0.01, weight_decay=0.1), ox.lazy(optax.adamw(0.01))])
def test_24_bits_follow_a_float32_run(inner, dtype):
    params, grads = h.tree(0, dtype), h.sparse_gradients(9)
    params["bias"] = params["bias"].astype(jnp.float32)
    end, state = h.run(MASTER_24(inner), params, grads)
    expected, _ = h.run(inner, optax.tree.cast(params, jnp.float32), grads)
    digit = float(jnp.finfo(dtype).eps)
    h.assert_close(ox.get_master_weights(end, state), expected, 9 * digit / 256, digit / 256)
    h.assert_close(end, ox.get_master_weights(end, state), digit / 2)


@wrappers
def test_a_weight_gets_the_same_noise_however_its_gradient_comes(wrap):
    params, grads, sgd = h.tree(0, jnp.bfloat16), h.sparse_gradients(4), ox.sgd(2**-8)
    runs = (
        (wrap(sgd), h.densify(grads)),
        (wrap(sgd), grads),
        (wrap(ox.lazy(sgd)), grads),
        (ox.lazy(wrap(sgd)), grads),
        (ox.param_groups(lambda: wrap(sgd), [{"mask": "table"}]), grads),
    )
    chex.assert_trees_all_equal(*(h.run(tx, params, g)[0] for tx, g in runs))


@wrappers
def test_weights_changed_from_outside_win(wrap):
    tx, loaded = wrap(ox.sgd(0.01)), h.tree(7, jnp.bfloat16)
    loaded["bias"] *= 0
    _, state = h.run(tx, h.tree(0, jnp.bfloat16), h.gradients(3))
    chex.assert_trees_all_equal(
        h.run(tx, loaded, [optax.tree.zeros_like(loaded)], state)[0], loaded
    )


@wrappers
def test_a_step_that_is_not_finite_shows(wrap):
    w, g = jnp.ones(2, jnp.bfloat16), jnp.array([jnp.nan, jnp.inf])
    np.testing.assert_array_equal(h.run(wrap(ox.sgd(1.0)), w, [g])[0].astype(g.dtype), -g)


@wrappers
def test_catching_up_loses_no_small_step(wrap):
    tx, w = wrap(ox.deferred_momentum(1e-5, 0.0, l2_decay=1.0)), jnp.ones((64, 64), jnp.bfloat16)

    def step(carry, row):
        carry = ox.catch_up(*carry, {"": row})
        return h.stepper(tx)(*carry, ox.IndexedSlices(row, jnp.zeros(64), w.shape)), None

    end = ox.catch_up(*jax.lax.scan(step, (w, tx.init(w)), jnp.arange(1000) % 64)[0])
    assert 1 - ox.get_master_weights(*end).mean() == pytest.approx(1 - (1 - 1e-5) ** 1000, rel=0.03)


@halves
@pytest.mark.parametrize(("wrap", "bits"), [(ox.master_weights, 24), (MASTER_24, 8)])
def test_a_float32_checkpoint_is_loaded_and_read_back(wrap, bits, dtype):
    saved, params = h.tree(1), {**h.tree(0, dtype), "bias": jnp.zeros(4)}
    saved["kernel"] = saved["kernel"].at[0].set(jnp.array([0.9999, 1.0001, -1.9999, 0]))
    tx = ox.skip_nonfinite(ox.param_groups(lambda: wrap(ox.adam()), [{"mask": "table"}]))
    for load in (ox.set_master_weights, jax.jit(ox.set_master_weights)):
        loaded = load(params, tx.init(params), jax.device_get(saved))
        chex.assert_trees_all_equal_dtypes(loaded, (params, tx.init(params)))
        h.assert_close(
            ox.get_master_weights(*loaded), saved, float(jnp.finfo(dtype).eps) / 2**bits / 2, 0
        )
        h.assert_close(loaded[0], saved, float(jnp.finfo(dtype).eps) / 2)


def test_a_checkpoint_that_does_not_fit_is_refused():
    params = h.tree(0, jnp.bfloat16)
    state = MASTER_24(ox.adam()).init(params)
    with pytest.raises(ValueError, match="Only one of weights and params has 'other'"):
        ox.set_master_weights(params, state, {**params, "other": 1.0})
    with pytest.raises(ValueError, match=r"'bias' with shape \(1,\)"):
        ox.set_master_weights(params, state, {**params, "bias": jnp.ones(1)})
    with pytest.raises(ValueError, match="params has no leaf 'kernel'"):
        ox.get_master_weights({"bias": params["bias"]}, state)
    with pytest.raises(ValueError, match=r"bits must be one of \[32, 24\], got 16"):
        ox.master_weights(ox.adam(), bits=16)


@wrappers
def test_a_later_rate_is_refused(wrap):
    tx = ox.skip_nonfinite(optax.chain(wrap(ox.scale_by_adam()), ox.scale_by_learning_rate(0.1)))
    with pytest.raises(ValueError, match="takes to be final"):
        tx.init(h.tree(0, jnp.bfloat16))


@wrappers
@pytest.mark.parametrize(
    "guard",
    [ox.skip_spikes, ox.skip_nonfinite, lambda tx: ox.skip_nonfinite(ox.accumulate(tx, 1))],
)
def test_a_step_that_is_skipped_inside_leaves_no_trace_in_the_noise(wrap, guard):
    tx, w = wrap(guard(ox.sgd(1e-4))), jnp.ones(256, jnp.bfloat16)
    skipped, plain = (h.run(tx, w, grads) for grads in ([w, w * jnp.nan, w], [w, w]))
    chex.assert_trees_all_equal(ox.get_master_weights(*skipped), ox.get_master_weights(*plain))


@pytest.mark.parametrize(("wrap", "digit"), [(ox.stochastic_rounding, 2**-7), (MASTER_24, 2**-15)])
def test_each_weight_moves_rightly_when_every_round_starts_with_a_new_count(wrap, digit):
    tx, w = wrap(ox.sgd(1.0)), jnp.full(256, 1.5, jnp.bfloat16)
    steps = np.random.default_rng(0).uniform(0.05, 0.15, (400, 256)).astype(np.float32)

    def one_round(carry, step):
        return h.stepper(tx)(carry[0], carry[1]._replace(count=jnp.int32(0)), step * digit), None

    end = jax.lax.scan(one_round, (w, tx.init(w)), steps)[0]
    moved = (1.5 - ox.get_master_weights(*end)) / digit
    assert moved.mean() == pytest.approx(40, rel=0.05)
    assert moved.min() > 10 and moved.max() < 80
