import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h


def drops_keywords(tx):
    return optax.GradientTransformation(tx.init, lambda g, s, p=None: tx.update(g, s, p))


def halves_state(tx, *, first):
    """Forwards the keywords, but changes the state before or after the rule does."""

    def halve(state):
        return jax.tree.map(lambda x: x / 2 if x.dtype == "float32" else x, state)

    def update(g, state, params=None, **extra):
        g, state = tx.update(g, halve(state) if first else state, params, **extra)
        return g, state if first else halve(state)

    return optax.GradientTransformationExtraArgs(tx.init, update)


INNERS = {
    "ours": ox.lamb(ox.warmup_schedule(0.1, 9), weight_decay=0.1),
    "stock": optax.adamw(optax.linear_schedule(0.1, 0, 9)),
    "multisteps": optax.MultiSteps(ox.adam(0.1), 2),
    "stock_multisteps": optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(),
    "dropped": drops_keywords(ox.master_weights(ox.adam(0.1))),
    "jitted": optax.GradientTransformationExtraArgs(ox.adam().init, jax.jit(ox.adam(0.1).update)),
    "changed_before": halves_state(ox.adam(0.1), first=True),
    "changed_after": halves_state(ox.adam(0.1), first=False),
    "master": ox.master_weights(ox.sgd(0.1, 0.9)),
}


@pytest.mark.parametrize("name", INNERS)
def test_overflows_leave_no_trace(name):
    tx = ox.dynamic_loss_scale(INNERS[name], init_scale=1.0)
    params, good = h.tree(0, jnp.float16), h.gradients(4, jnp.float16)
    bad = [{**good[0], "bias": good[0]["bias"] * x} for x in (jnp.inf, jnp.nan)] * 60
    clean, clean_state = h.run(tx, params, good)
    with jax.checking_leaks():
        end, state = h.run(tx, params, good[:1] + bad + good[1:])
    chex.assert_trees_all_equal(
        (end, state.skip_state.inner_state), (clean, clean_state.skip_state.inner_state)
    )
    assert np.isfinite(end["bias"]).all()
    assert (end["bias"] != params["bias"]).any()
    assert ox.metrics(state)["skipped_steps"] == 120


def test_agrees_with_apply_if_finite():
    grads = h.gradients(5)
    grads[2]["kernel"] *= jnp.nan
    ours, _ = h.run(ox.skip_nonfinite(optax.adam(0.1)), h.tree(), grads)
    h.assert_close(ours, h.run(optax.apply_if_finite(optax.adam(0.1), 9), h.tree(), grads)[0])


def test_the_scale_grows_backs_off_and_shows_when_it_is_stuck():
    tx = ox.dynamic_loss_scale(ox.sgd(1.0), init_scale=2, growth_interval=2, max_scale=6)
    grads = [1.0] * 6 + [np.inf] * 5 + [1.0]
    seen = [ox.metrics(state) for _, state in h.history(tx, jnp.zeros(()), grads)]
    assert [m["loss_scale"] for m in seen] == [2, 4, 4, 6, 6, 6, 3, 1.5, 1, 1, 1, 1]
    assert [m["stuck_steps"] for m in seen] == [0] * 9 + [1, 2, 0]
    assert [m["skipped"] for m in seen] == [g == np.inf for g in grads]
    assert [m["step"] for m in seen] == [1, 2, 3, 4, 5] + [6] * 6 + [7]
    assert (seen[0]["grad_norm"], seen[0]["learning_rate"]) == (0.5, 1)


def test_scaling_rescues_a_gradient_that_underflows():
    def moved(tx):
        w = jnp.ones(1, jnp.float16)
        state = tx.init(w)
        g = jax.grad(lambda w: ox.scale_loss(w.astype(float).sum() * 1e-8, state))(w)
        return tx.update(g, state, w)[0]

    assert moved(ox.sgd(1e8)) == 0
    h.assert_close(moved(ox.dynamic_loss_scale(ox.sgd(1e8))), -1, 1e-3)


def test_clipping_sees_unscaled_gradients():
    inner = optax.chain(ox.clip_by_global_norm(1.0), ox.sgd(1.0))
    grads = h.sparse_gradients(2)
    big = [{k: g * 2.0**14 for k, g in tree.items()} for tree in grads]
    expected, _ = h.run(inner, h.tree(), grads)
    h.assert_close(h.run(ox.dynamic_loss_scale(inner), h.tree(), big)[0], expected)


def test_a_nan_under_a_dropped_id_is_no_overflow():
    tx, g = ox.skip_nonfinite(ox.sgd(1.0)), ox.IndexedSlices([0, -1], [1.0, np.nan], (2,))
    assert h.run(tx, jnp.zeros(2), [g])[0].tolist() == [-1, 0]


def test_state_is_widened_unless_it_is_half_by_request():
    params = h.tree(0, jnp.bfloat16)
    for inner in (optax.adam(0.1, mu_dtype=jnp.bfloat16), ox.adam(state_dtype="bfloat16")):
        state = ox.skip_nonfinite(inner).init(params)
        assert optax.tree.get(state, "mu")["bias"].dtype == jnp.bfloat16
    state = ox.skip_nonfinite(optax.adam(0.1)).init(params)
    assert optax.tree.get(state, "nu")["bias"].dtype == jnp.float32


SCALED = ox.dynamic_loss_scale(ox.adam())


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip(1.0), SCALED),
        optax.chain(SCALED, optax.ema(0.9)),
        optax.MultiSteps(SCALED, 2),
        optax.masked(SCALED, {"bias": False, "kernel": True, "table": True}),
        ox.skip_nonfinite(SCALED),
        ox.dynamic_loss_scale(SCALED),
    ],
)
def test_a_misplaced_loss_scale_raises(tx):
    with pytest.raises(ValueError, match="dynamic_loss_scale"):
        ox.scale_loss(1.0, tx.init(h.tree()))


def test_master_weights_keep_small_steps():
    tx, w = ox.master_weights(ox.adam(1e-4)), jnp.ones(2, jnp.bfloat16)
    end, state = h.run(tx, w, [w] * 1000)
    assert end.tolist() == [jnp.bfloat16(0.9)] * 2
    h.assert_close(state.master, 0.9, 1e-4)
    assert h.run(ox.adam(1e-4), w, [w] * 1000)[0].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("inner", [ox.sgd(0.01), ox.lamb(0.01, weight_decay=0.1)])
def test_master_weights_follow_a_float32_run(inner, dtype):
    params, grads = h.tree(0, dtype), h.sparse_gradients(9)
    params["bias"] = params["bias"].astype(jnp.float32)
    end, state = h.run(ox.master_weights(inner), params, grads)
    expected, _ = h.run(inner, optax.tree.cast(params, jnp.float32), grads)
    assert state.master["bias"] is None
    h.assert_close({**state.master, "bias": end["bias"]}, expected)
    np.testing.assert_array_equal(end["table"], state.master["table"].astype(dtype))


def test_weights_loaded_after_init_are_kept():
    tx, grads = ox.master_weights(ox.sgd(0.01)), h.sparse_gradients(3)
    loaded, stale = h.tree(7, jnp.bfloat16), tx.init(h.tree(0, jnp.bfloat16))
    chex.assert_trees_all_equal(h.run(tx, loaded, grads, stale)[0], h.run(tx, loaded, grads)[0])


def test_weights_cast_after_init_raise():
    tx = ox.master_weights(ox.sgd(0.01))
    with pytest.raises(ValueError, match="'bias' is float16 now"):
        tx.update(h.tree(), tx.init(h.tree()), h.tree(0, jnp.float16))


def test_metrics_of_stock_chains():
    tx = optax.inject_hyperparams(optax.adam)(0.5)
    assert ox.metrics(h.run(tx, h.tree(), h.gradients(2))[1]) == {"learning_rate": 0.5, "step": 2}
    assert ox.metrics(optax.sgd(0.1).init(h.tree())) == {}
