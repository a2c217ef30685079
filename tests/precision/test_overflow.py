import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests.table import taking_dense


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
    tx = ox.dynamic_loss_scale(INNERS[name], init_scale=1.0, min_scale=1.0)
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
    tx = ox.dynamic_loss_scale(
        ox.sgd(1.0), init_scale=2, growth_interval=2, min_scale=1, max_scale=6
    )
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


def test_clips_reuse_the_checks_norms_but_only_of_the_same_gradients():
    g = jnp.ones((64, 128), jnp.float16)

    def run(*links):
        tx = ox.dynamic_loss_scale(optax.chain(*links), init_scale=2)
        jaxpr = jax.make_jaxpr(tx.update)(g, tx.init(g))
        sums = [e for e in jaxpr.eqns if any(v.aval.shape == g.shape for v in e.invars)]
        passes = sum(e.primitive.name == "reduce_sum" for e in sums)
        return passes, jnp.linalg.norm(tx.update(g, tx.init(g))[0])

    for clip in (ox.clip_by_global_norm(1.0), ox.clip_by_norm(1.0)):
        (first, norm), (later, changed) = run(clip), run(optax.scale(3.0), clip)
        assert later == first + 1
        h.assert_close((norm, changed), (1, 1))


def square(w):
    return (w**2).sum()


@pytest.mark.parametrize(
    "wrap", [ox.skip_nonfinite, lambda tx: taking_dense(ox.lazy(tx)), ox.master_weights]
)
@pytest.mark.parametrize("name", ["lbfgs", "sam", "noise"])
def test_stock_optimizers_with_callbacks_or_keys(wrap, name):
    w = jnp.array([1.0, 2.0])
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True)
    tx, extra = {
        "lbfgs": (optax.lbfgs(), {"value": square(w), "grad": 2 * w, "value_fn": square}),
        "sam": (sam, {"grad_fn": lambda w, _: 2 * w}),
        "noise": (optax.noisy_sgd(0.1, key=0), {}),
    }[name]
    got, expected = (t.update(2 * w, t.init(w), w, **extra)[0] for t in (wrap(tx), tx))
    h.assert_close(got, expected)


def test_a_users_transformation_sees_nothing_of_ours():
    seen = []

    def spy(tx):
        def update(g, state, params=None, **extra):
            seen.append((extra, jax.tree.structure(state)))
            return tx.update(g, state, params, **extra)

        return optax.GradientTransformationExtraArgs(tx.init, update)

    tx, params = ox.dynamic_loss_scale(ox.lazy(spy(ox.adam()))), h.tree()
    tx.update(h.sparse_gradients(1)[0], tx.init(params), params, loss=1.0)
    assert seen
    assert all(x == ({"loss": 1.0}, jax.tree.structure(ox.adam().init(params))) for x in seen)


def test_a_wrapper_that_swaps_two_states_is_still_undone():
    pair = optax.chain(ox.scale_by_adam(), ox.scale_by_adam())

    def update(g, state, params=None):
        g, state = pair.update(g, state)
        return g, state[::-1]

    tx, good = ox.skip_nonfinite(optax.GradientTransformation(pair.init, update)), h.tree(1)
    (_, before), (_, after) = h.history(tx, h.tree(), [good, optax.tree.scale(jnp.nan, good)])
    chex.assert_trees_all_equal(before.inner_state, after.inner_state)


def test_state_that_starts_as_an_integer_is_not_truncated():
    rule = optax.GradientTransformation(lambda w: 0, lambda g, s, w=None: (g, s + 0.1 * g.sum()))
    tx, w = ox.skip_nonfinite(rule), jnp.ones(1)
    h.assert_close(tx.update(w, tx.init(w), w)[1].inner_state, 0.1)


def test_a_summed_float16_loss_trains_with_a_scale_below_one():
    tx = ox.dynamic_loss_scale(ox.adam(0.01))

    def step(carry, _):
        w, state = carry

        def loss(w):
            out = w.astype("float16") * jnp.ones((40_000, 1), "float16")
            return ox.scale_loss(jnp.sum(out.astype("float32") ** 2), state)

        return h.stepper(tx)(w, state, jax.grad(loss)(w[None])[0]), state.loss_scale

    (w, _), scales = jax.lax.scan(step, (jnp.ones(1), tx.init(jnp.ones(1))), length=300)
    assert abs(w[0]) < 0.01
    assert scales.min() < 1
