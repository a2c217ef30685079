"""State in one byte an entry, against float64 NumPy and against float32 state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._precision.storage import formats
from tests import helpers as h

SHAPE = 64, 64
RULES = {
    "adam": ox.scale_by_adam,
    "adamax": ox.scale_by_adamax,
    "radam": ox.scale_by_radam,
    "adagrad": ox.scale_by_adagrad,
    "momentum": ox.scale_by_momentum,
}


def noisy(steps, size=1.0, mean=0.3):
    rng = np.random.default_rng(0)
    return ((rng.standard_normal((steps, *SHAPE), np.float32) + mean) * size).astype(np.float32)


def directions(tx, grads):
    def step(state, g):
        return tx.update(g, state)[::-1]

    state, out = jax.lax.scan(step, tx.init(grads[0]), grads)
    return np.asarray(out), state


def both(name, grads):
    return [directions(RULES[name](state_dtype=t), grads)[0] for t in (jnp.int8, None)]


@pytest.mark.slow
def test_the_moments_are_unbiased_over_10000_steps():
    grads = noisy(10_000)
    state = directions(ox.scale_by_adam(state_dtype=jnp.int8), grads)[1]
    ages = np.arange(len(grads))[::-1]
    for field, rate, x in ((state.mu, 0.9, grads), (state.nu, 0.999, grads**2)):
        exact = np.tensordot((1 - rate) * rate**ages, x, 1)
        assert formats.decode(field).mean() == pytest.approx(exact.mean(), rel=0.01)


@pytest.mark.parametrize("name", RULES)
def test_steps_are_right_on_average_where_a_row_spans_four_orders_of_magnitude(name):
    ours, exact = both(name, noisy(3000, np.logspace(0, -4, SHAPE[1])))
    by_size = [x.reshape(-1, 4, 16).mean((0, 2)) for x in (ours, exact)]
    np.testing.assert_allclose(*by_size, rtol=0.03)
    assert abs(ours).max() < 2 * abs(exact).max()


@pytest.mark.parametrize("name", ["adam", "adamax", "adagrad"])
@pytest.mark.parametrize("outlier", [1e4, 1e12])
def test_an_outlier_throws_no_weight_and_reaches_no_other_row(name, outlier):
    grads = noisy(1000)
    grads[100, 0, 0] = outlier
    ours, exact = both(name, grads)
    assert abs(ours).max() < 2 * abs(exact).max()
    assert ours[200:, 1:].mean() == pytest.approx(exact[200:, 1:].mean(), rel=0.03)
    if outlier == 1e4:
        assert ours[200:, 0].mean() == pytest.approx(exact[200:, 0].mean(), rel=0.1)


def test_a_rarely_seen_row_gathers_no_noise_while_it_is_idle():
    grads = noisy(1500)
    grads[np.arange(1500) % 500 > 0] = 0
    ours, exact = both("adam", grads)
    assert abs(ours).max() < 1.3 * abs(exact).max()
    np.testing.assert_allclose(ours[1100] / ours[1000], exact[1100] / exact[1000], rtol=0.15)
    assert abs(ours).sum() == pytest.approx(abs(exact).sum(), rel=0.01)


def test_a_rarely_seen_entry_of_a_busy_row_stays_bounded():
    grads = noisy(3000)
    grads[np.arange(3000) % 1000 > 0, :, 1:] = 0
    ours, exact = both("adam", grads)
    assert abs(ours).max() < 2 * abs(exact).max()


@pytest.mark.parametrize("shape", [(2, 1024, 16), (2, 1024, 4), (2, 3, 128, 8)])
def test_each_row_of_a_stacked_leaf_has_its_own_scale(shape):
    grads = jnp.full((10, *shape), 1e-6).at[..., 0, :].set(1.0)
    ours, exact = both("adam", grads)
    assert ours[..., 1:, :].mean() == pytest.approx(exact[..., 1:, :].mean(), rel=0.05)


@pytest.mark.parametrize(
    "tx",
    [
        ox.adam(state_dtype=jnp.int8),
        ox.skip_nonfinite(ox.compact_state(optax.adam(0.1))),
        ox.compact_state(optax.masked(optax.adam(0.1), {"w": True, "b": True})),
    ],
)
def test_map_params_gives_the_codes_a_tree_like_the_weights(tx):
    params = {"w": jnp.ones(SHAPE), "b": jnp.ones(2)}
    state = h.run(tx, params, [params])[1]
    state = optax.tree.map_params(tx, jnp.multiply, state, {"w": False, "b": True})
    moments = ox.interop.export_state(state, params, "popart", transpose=False)
    assert not moments["Accl1___w"].any() and moments["Accl1___b"] == pytest.approx(0.1)


def test_a_nan_shows():
    tx, g = ox.scale_by_adam(state_dtype=jnp.int8), jnp.ones(SHAPE).at[3, 5].set(jnp.nan)
    assert jnp.isnan(tx.update(g, tx.init(g))[0][3, 5])


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ((512, 256), 2.04),
        ((3, 3, 64, 128), 2.07),
        ((128, 64, 3, 3), 2.02),
        ((4096, 16), 2.51),
        ((100_000,), 4.01),
        ((100_000, 1), 4.01),
    ],
)
def test_bytes_a_parameter(shape, most):
    w = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    state = jax.eval_shape(ox.adam(state_dtype="int8").init, w)
    assert 2 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / w.size < most


@pytest.mark.parametrize("shape", [(128, 64), (128, 2, 64)])
@pytest.mark.parametrize(
    ("wrap", "make"), [(ox.lazy, ox.adam), (ox.lazy, ox.adamax), (lambda tx: tx, ox.adagrad)]
)
def test_a_sparse_step_gives_its_rows_the_dense_result_and_leaves_the_rest(wrap, make, shape):
    tx, w, ids = make(0.1, state_dtype=jnp.int8), jnp.zeros(shape), np.array([90, 3, 17])
    values = np.random.default_rng(0).normal(size=(3, 3, *shape[1:])).astype(np.float32)
    grads = [ox.IndexedSlices(ids, x, shape) for x in values]
    (ours, state), (dense, _) = h.run(wrap(tx), w, grads), h.run(tx, w, h.densify(grads))
    h.assert_close(ours, dense)
    for old, new in zip(*map(jax.tree.leaves, (wrap(tx).init(w), state)), strict=True):
        if old.shape[:1] == shape[:1]:
            chex.assert_trees_all_equal(np.delete(old, ids, 0), np.delete(new, ids, 0))


def test_a_table_that_is_looked_up_by_column_is_refused_by_lazy():
    tx, w = ox.lazy(ox.adam(state_dtype=jnp.int8)), {"table": jnp.ones(SHAPE)}
    with pytest.raises(ValueError, match="'table' is looked up by column"):
        h.run(tx, w, [{"table": ox.IndexedSlices([1], jnp.ones((64, 1)), SHAPE, 1)}])


@pytest.mark.parametrize("make", [ox.adam, ox.adamax, ox.adagrad])
def test_an_export_is_decoded_and_an_import_encoded(make):
    shapes = {"bias": (64,), "kernel": SHAPE}
    w, grads = h.tree(0, shapes=shapes), [h.tree(i, shapes=shapes) for i in range(3)]
    small, wide = make(0.1, state_dtype=jnp.int8), make(0.1)
    exact, ours = (
        ox.interop.export_state(h.run(tx, w, grads)[1], w, "torch", transpose=False)
        for tx in (wide, small)
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, exact)
    for k, x in exact.items():
        assert np.linalg.norm(ours[k] - x) <= 0.1 * np.linalg.norm(x)
    imported = ox.interop.import_state(exact, small.init(w), w, "torch", transpose=False)
    chex.assert_trees_all_equal_shapes_and_dtypes(imported, small.init(w))
    h.assert_close(
        ox.interop.export_state(imported, w, "torch", transpose=False), exact, 1 / 16, 1e-5
    )


def test_complex_moments_are_refused():
    w = jnp.ones(SHAPE, jnp.complex64)
    with pytest.raises(ValueError, match="int8 cannot hold complex"):
        h.run(ox.adam(state_dtype=jnp.int8), w, [w])
