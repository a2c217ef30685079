import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

ELEMENT_WISE = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 5), weight_decay=0.1),
    "adamax": optax.adamax(0.1),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(0.1, momentum=0.9, centered=True),
    "lion": optax.lion(0.1),
    "masked": optax.masked(optax.adam(0.1), {"bias": False, "kernel": False, "table": True}),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "sparse_momentum": ox.sparse_momentum(0.1, nesterov=True, l2_decay=0.1),
    "clipped": optax.chain(ox.clip_by_global_norm(1.0), ox.adam(0.1, weight_decay=0.1)),
    "master": ox.master_weights(ox.adam(0.1, weight_decay=0.1)),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_touched_rows_take_the_dense_step_and_idle_rows_stand_still(name, axis):
    inner = ELEMENT_WISE[name]
    params, tx = h.tree(0, jnp.float16 if name == "master" else np.float32), ox.lazy(inner)
    state, lazy_step, dense_step = (tx.init(params), *(jax.jit(h.stepper(t)) for t in (tx, inner)))
    for g in h.sparse_gradients(4, axis):
        before = params, state.inner_state
        dense = dense_step(*before, h.densify(g))
        params, state = lazy_step(params, state, g)
        idle = ~np.isin(np.arange(h.SHAPES["table"][axis]), g["table"].indices)
        trees = jax.device_get((before, dense, (params, state.inner_state)))
        for old, expected, new in zip(*map(jax.tree.leaves, trees), strict=True):
            if new.shape == h.SHAPES["table"]:
                assert (
                    np.compress(idle, new, axis).tobytes() == np.compress(idle, old, axis).tobytes()
                )
                new, expected = (np.compress(~idle, x, axis) for x in (new, expected))
            h.assert_close(new, expected)


def test_tables_of_one_shape_keep_their_own_state():
    params = {name: jnp.zeros((4, 4)) for name in "abc"}
    grads = {
        "a": ox.IndexedSlices([0], jnp.ones((1, 4)), (4, 4)),
        "b": ox.IndexedSlices([2], jnp.ones((4, 1)), (4, 4), axis=1),
        "c": jnp.ones((4, 4)),
    }
    tx = ox.lazy(optax.trace(0.9))
    h.assert_close(tx.update(grads, tx.init(params))[1].inner_state.trace, h.densify(grads))


def test_an_empty_gradient_only_counts_a_step():
    w = jnp.ones((4, 2))
    end, state = h.run(ox.lazy(ox.adam(weight_decay=0.1)), w, [ox.IndexedSlices([], [], w.shape)])
    assert (end.tolist(), ox.metrics(state)["step"]) == (w.tolist(), 1)


def test_a_trust_ratio_is_that_of_the_touched_rows():
    w, g = jnp.array([3.0, 100.0, 4.0]), ox.IndexedSlices([0, 2, 2], [0.0, 1.0, 1.0], (3,))
    h.assert_close(h.run(ox.lazy(ox.scale_by_trust_ratio()), w, [g])[0], np.array([3, 100, 9]))


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.adafactor(0.1, min_dim_size_to_factor=2), "cannot slice the state '0.v_"),
        (optax.sm3(0.1), "cannot slice"),
        (optax.scale_by_lbfgs(), "cannot slice"),
        (optax.MultiSteps(ox.adam(), 2), "Inside lazy, MultiSteps"),
        (optax.apply_every(2), "Inside lazy, ApplyEvery"),
        (optax.flatten(optax.adam(0.1)), "cannot slice"),
        (ox.deferred_momentum(0.1), "leave lazy out"),
        (optax.adafactor(0.1), "cannot slice"),
        (optax.clip_by_block_rms(1.0), "mean over a table's rows"),
        (optax.scale_by_param_block_rms(), "mean over a table's rows"),
        (optax.stateless_with_tree_map(lambda g, _: g - g.mean(0, keepdims=True)), "mean over"),
        (ox.lookahead(ox.adam()), "Inside lazy, Lookahead"),
    ],
)
def test_refuses_state_that_it_cannot_slice(inner, message):
    with pytest.raises(ValueError, match=message):
        h.run(ox.lazy(inner), h.tree(), h.sparse_gradients(1))


def row_wise_adagrad(*, as_list):
    """A user's own rule, with one number a row. Its state need not mirror the parameters."""

    def init(params):
        sums = jax.tree.map(lambda p: jnp.zeros(len(p)), params)
        return jax.tree.leaves(sums) if as_list else sums

    def update(grads, state, params=None):
        flat, tree = jax.tree.flatten(grads)
        sums = [s + (g**2).mean(1) for s, g in zip(jax.tree.leaves(state), flat, strict=True)]
        out = [-g / jnp.sqrt(s[:, None] + 0.1) for s, g in zip(sums, flat, strict=True)]
        return tree.unflatten(out), jax.tree.structure(state).unflatten(sums)

    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize("as_list", [False, True])
def test_state_with_one_number_a_row(as_list):
    tx, params = row_wise_adagrad(as_list=as_list), {k: jnp.ones((4, 4)) for k in "abc"}
    grads = [
        {
            "a": ox.IndexedSlices([i, 3, 3], h.tree(i)["table"][:3], (4, 4)),
            "b": h.tree(i)["table"][:4],
            "c": ox.IndexedSlices([2 - i], h.tree(i)["kernel"][:1], (4, 4)),
        }
        for i in range(3)
    ]
    end, state = h.run(ox.lazy(tx), params, grads)
    h.assert_close((end, state.inner_state), h.run(tx, params, h.densify(grads)))


def test_stock_state_of_a_half_precision_table_is_wide():
    tx, w = ox.lazy(optax.adagrad(0.1)), jnp.zeros((4, 1), jnp.bfloat16)
    g = ox.IndexedSlices([1], jnp.ones((1, 1), w.dtype), w.shape)
    steps = jax.lax.scan(lambda s, _: tx.update(g, s, w)[::-1], tx.init(w), length=10_000)[1]
    h.assert_close(steps.values[-1], -0.1 / np.sqrt(10_000.1))


def test_half_precision_stock_state_that_was_saved_still_resumes():
    tx, params = ox.lazy(optax.adam(0.1)), h.tree(0, jnp.bfloat16)
    _, half = h.run(optax.adam(0.1), params, h.gradients(2, jnp.bfloat16))
    old = tx.init(params)._replace(inner_state=half)
    saved = ox.interop.export_state(old, params, "optaxx")
    restored = ox.interop.import_state(saved, tx.init(params), params, "optaxx")
    h.assert_close(restored, old, 0, 0)
    chex.assert_trees_all_equal_dtypes(restored, tx.init(params))
    chex.assert_trees_all_equal_dtypes(h.run(tx, params, h.sparse_gradients(1), old)[1], old)


def test_a_rule_under_cond_leaks_no_tracer():
    params, grads = h.tree(), h.sparse_gradients(2)
    with jax.checking_leaks():
        end, _ = h.run(
            ox.skip_nonfinite(ox.lazy(optax.apply_if_finite(ox.adam(), 3))), params, grads
        )
    h.assert_close(end, h.run(ox.lazy(ox.adam()), params, grads)[0])


def test_keys_and_integers_in_the_state_of_a_table():
    def init(w):
        return jax.random.split(jax.random.key(0), len(w)), jnp.zeros(w.shape, int)

    def update(g, state, params=None):
        return g, (jax.vmap(lambda key: jax.random.fold_in(key, 1))(state[0]), state[1] + 1)

    tx, w = ox.skip_nonfinite(ox.lazy(optax.GradientTransformation(init, update))), jnp.ones((3, 1))
    _, state = tx.update(ox.IndexedSlices([1, 1], w[:2], w.shape), tx.init(w))
    keys, visits = state.inner_state.inner_state
    assert visits.tolist() == [[0], [1], [0]]
    assert (keys != init(w)[0]).tolist() == [False, True, False]


SPARSE_ADAM = h.cases("torch_sparse_adam")


@pytest.mark.parametrize("name", SPARSE_ADAM)
def test_equals_torch_sparse_adam(name, x64):
    case = SPARSE_ADAM[name]
    lr, b1, b2, eps = case["hyper"].values()
    shape = np.shape(case["params"]["w"])
    grads = [{"w": ox.IndexedSlices(s["index"], s["grads"]["w"], shape)} for s in case["steps"]]
    h.replay(
        ox.lazy(ox.adam(lr, b1, b2, eps, eps_placement="before_correction")), case, "float64", grads
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_masked_padding_trains_no_row_with_skip_zero_rows(axis):
    ids, table = jnp.array([1, -1, 1, -1]), jnp.ones((4, 4))

    def loss(table):
        return (jnp.take(table, ids, axis).sum(1 - axis) * (ids >= 0)).sum()

    def moved(skip):
        tx = ox.lazy(ox.adam(0.1, weight_decay=0.1), skip_zero_rows=skip)
        end, _ = h.run(tx, table, [ox.sparse_value_and_grad(loss, True)(table)[1]] * 3)
        return np.flatnonzero((end != 1).any(1 - axis)).tolist()

    assert (moved(False), moved(True)) == ([1, 3], [1])


def test_stochastic_rounding_does_not_depend_on_the_order_of_the_ids():
    tx, table = ox.lazy(ox.adam(state_dtype="bfloat16")), h.tree()["table"]
    ids, values = jnp.arange(16), h.tree(1)["table"]
    a, b = (ox.IndexedSlices(ids[::s], values[::s], table.shape) for s in (1, -1))
    chex.assert_trees_all_equal(h.run(tx, table, [a]), h.run(tx, table, [b]))


def then(rule, fn):
    return optax.chain(rule, optax.stateless_with_tree_map(lambda x, _: fn(x)))


@pytest.mark.parametrize(
    "rule",
    [
        optax.contrib.muon(0.1),
        then(optax.trace(0.9), lambda x: jnp.linalg.qr(x)[0]),
        then(optax.identity(), lambda x: x.cumsum(0)),
    ],
    ids=["muon", "qr", "cumsum"],
)
def test_a_rule_that_mixes_rows_is_refused(rule):
    tx, w, g = ox.lazy(rule), h.tree()["table"], h.sparse_gradients(1)[0]["table"]
    with pytest.raises(ValueError, match="mixes a table's rows"):
        jax.eval_shape(tx.update, g, tx.init(w), w)


def test_a_product_over_the_gradients_rows_alone_is_exact():
    rule, g = then(optax.identity(), lambda x: x @ (x.T @ x)), h.sparse_gradients(1)[0]["table"]
    w = h.tree()["table"]
    h.assert_close(h.run(ox.lazy(rule), w, [g])[0], h.run(rule, w, [g.to_dense()])[0], atol=1e-5)


@pytest.mark.parametrize(
    "rule",
    [
        optax.scale_by_rms(eps=0.0),
        optax.scale_by_adam(eps=0.0),
        optax.GradientTransformation(
            jnp.ones_like, lambda g, v, _: (g / jnp.sqrt(v + g**2), v + g**2)
        ),
    ],
    ids=["rms", "adam", "custom"],
)
def test_a_norm_after_a_rule_with_no_eps_is_refused(rule):
    tx, w = ox.lazy(optax.chain(rule, optax.clip_by_global_norm(1))), jnp.zeros((4, 2))
    grads = [ox.IndexedSlices([1, 1], jnp.ones((2, 2)), w.shape)]
    with pytest.raises(ValueError, match="eps above 0"):
        h.run(tx, w, grads)
    assert jnp.isfinite(h.run(ox.lazy(rule), w, grads)[0]).all()  # Alone, it keeps rows apart.


def test_rows_of_integer_state_that_become_floats_are_refused():
    rule = optax.GradientTransformation(
        lambda w: jnp.zeros(w.shape, int), lambda g, s, _: (g, s + g)
    )
    tx, w = ox.lazy(rule), jnp.zeros(4)
    with pytest.raises(TypeError, match="turns int32 state into float32"):
        tx.update(ox.IndexedSlices([1], [0.5], w.shape), tx.init(w), w)
