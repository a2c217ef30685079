"""What every transformation promises. `devices/` adds the sharded part."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE


@pytest.fixture(params=TABLE)
def entry(request):
    return TABLE[request.param]


@pytest.fixture
def tx(entry):
    return entry.make(entry.rate)


@pytest.fixture
def params(entry):
    return h.tree(0, entry.dtype)


def types(tree):
    return jax.tree.map(jax.typeof, tree)


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.without])
def test_a_rows_setting_makes_its_wrapper_act(name):
    entry, grads = TABLE[name], h.sparse_gradients(7)
    ours, plain = (
        h.run(make(entry.rate), h.tree(0, entry.dtype), grads)[0]
        for make in (entry.make, entry.without)
    )
    assert optax.tree.norm(optax.tree.sub(ours, plain)) > 1e-3


def test_converges_under_jit_and_scan(entry, tx, params):
    target = h.tree(1, entry.dtype) | {name: params[name] for name in entry.frozen}

    def step(carry, _):
        return h.stepper(tx)(*carry, optax.tree.sub(carry[0], target)), None

    (end, _), _ = jax.jit(lambda c: jax.lax.scan(step, c, length=300))((params, tx.init(params)))
    before, after = (optax.tree.norm(optax.tree.sub(p, target)) for p in (params, end))
    assert after < 0.1 * before


@pytest.mark.core
def test_compiles_once_takes_unknown_keywords_and_can_be_donated(entry, tx, params):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, unknown=1.0)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    state = tx.init(params)
    for grads in h.gradients(2 * entry.calls):
        params, state = step(params, state, grads)
    assert ox.metrics(state)["step"] == 2


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_keeps_its_state_type_and_gives_wide_updates(entry, tx, dtype, x64):
    tx = ox.stochastic_rounding(tx) if entry.follows_the_rate else tx
    params, grads = h.tree(0, dtype), h.tree(1, dtype)
    state = tx.init(params)
    updates, after = jax.jit(tx.update)(grads, state, params)
    assert types(after) == types(state)
    for leaf in jax.tree.leaves(updates):
        assert leaf.dtype == jnp.promote_types(dtype, jnp.float32)
        assert np.isfinite(leaf).all()


@pytest.mark.slow
def test_takes_a_schedule_and_agrees_with_itself_when_injected(entry, tx, params):
    def schedule(count):
        return jnp.asarray(entry.rate)

    expected, _ = h.run(tx, params, h.gradients(7))
    injected = optax.inject_hyperparams(entry.make, hyperparam_dtype=jnp.float32)(entry.rate)
    for other in [injected, entry.make(schedule)] if entry.takes_schedule else [injected]:
        h.assert_close(h.run(other, params, h.gradients(7))[0], expected, 1e-5, 1e-5)


@pytest.mark.slow
def test_accumulates_under_multisteps(entry, tx, params):
    grads, multi = h.gradients(1) * entry.calls, optax.MultiSteps(tx, 2)
    state = multi.init(params)._replace(acc_grads=optax.tree.zeros_like(grads[0]))  # Not float16.
    (halfway, _), *_, (end, _) = h.history(multi, params, grads * 2, state)
    chex.assert_trees_all_equal(halfway, params)
    h.assert_close(end, h.run(tx, params, grads)[0])


def test_map_params_finds_exactly_the_weight_shaped_state(tx, params):
    state = jax.eval_shape(tx.init, params)
    shapes = {shape[:n] for shape in h.SHAPES.values() for n in (1, 2)}  # Or one number a row.
    marked = optax.tree.map_params(tx, lambda _: "weight", state)
    for (path, x), mark in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(marked), strict=True
    ):
        by_path = x.dtype == "int32" or re.search("trust_ratios|scales", str(path))
        assert isinstance(mark, str) == (x.shape in shapes and not by_path)


def test_initialises_from_shapes(entry, tx):
    params = h.tree(0, jnp.bfloat16)
    shapes = jax.eval_shape(lambda: params)
    state = jax.eval_shape(tx.init, shapes) if entry.reads_weights else tx.init(shapes)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sparse_gradient_means_its_dense_form(entry, tx, params, axis):
    grads, start = h.sparse_gradients(7, axis), ox.apply_pruning(params, tx.init(params))
    (sparse, _), (dense, _) = (ox.catch_up(*h.run(tx, start, g)) for g in (grads, h.densify(grads)))
    if entry.lazy:
        del sparse["table"], dense["table"]
    h.assert_close(sparse, dense)


def test_a_skipped_step_leaves_no_trace(entry, tx, params):
    if entry.outermost:
        with pytest.raises(ValueError, match=r"outermost|outside"):
            jax.eval_shape(ox.skip_nonfinite(tx).init, params)
        return
    if "skipped" not in jax.eval_shape(lambda: ox.metrics(tx.init(params))):
        tx = ox.skip_nonfinite(tx)
    good, bad = h.sparse_gradients(2)
    bad["bias"] *= jnp.inf
    runs = h.history(tx, params, [good, bad])
    chex.assert_trees_all_equal(*((p, getattr(s, "skip_state", s).inner_state) for p, s in runs))


def test_other_leaves_pass_through(tx, params):
    params = {**params, "none": None, "ids": jnp.arange(3), "flag": jnp.array(True)}
    float0 = np.zeros((), jax.dtypes.float0)
    grads = {**h.tree(1), "none": None, "ids": jnp.arange(3), "flag": float0}

    @jax.jit
    def others(params, state):
        updates, _ = tx.update(grads, state, params)
        return updates["none"], updates["ids"], optax.apply_updates(params, updates)["flag"]

    got = others(params, tx.init(params))
    chex.assert_trees_all_equal(got, (None, grads["ids"], params["flag"]), strict=True)


def test_an_integer_gradient_means_its_value(tx, params):
    whole, update = {k: jnp.ones(shape, int) for k, shape in h.SHAPES.items()}, jax.jit(tx.update)
    got, expected = (
        update(g, tx.init(params), params) for g in (whole, optax.tree.cast(whole, "float32"))
    )
    chex.assert_trees_all_equal(got, expected, strict=True)


def test_a_gradient_of_none_leaves_that_weights_state_alone(entry, tx, params):
    grads, update, state = h.tree(1), jax.jit(tx.update), tx.init(params)
    for _ in range(entry.calls):
        state = update(grads, state, params)[1]
    after = state
    for _ in range(entry.calls):
        updates, after = update({**grads, "kernel": None}, after, params)
    assert updates["kernel"] is None if entry.calls == 1 else not updates["kernel"].any()
    assert types(after) == types(state)
    kept = (s.inner_state if entry.calls > 1 else s for s in (state, after))  # Not the window.
    for old, new in zip(*map(jax.tree.leaves, kept), strict=True):
        assert old.shape != h.SHAPES["kernel"] or (old == new).all()


@pytest.mark.slow
def test_an_infinite_weight_stays_so(entry, tx):
    tx = ox.stochastic_rounding(tx) if entry.follows_the_rate else tx
    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(7)
    params["kernel"] = params["kernel"].at[0, 0].set(-jnp.inf)
    params["table"] = params["table"].at[:, 0].set(-jnp.inf)
    end, state = ox.catch_up(*h.run(tx, params, grads))
    for name, x in end.items():
        np.testing.assert_array_equal(np.asarray(x)[~np.isfinite(x)], -np.inf, name)
        np.testing.assert_array_equal(np.isinf(x), np.isinf(params[name]), name)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(state))


@pytest.mark.slow
def test_derivatives_through_an_update(entry, tx, x64):
    params, grads, towards = (h.tree(seed, np.float64) for seed in range(3))

    def moved(params, g, length):
        g = optax.tree.add_scale(g, length, towards)
        state = tx.update(g, tx.init(params), params)[1]
        return optax.tree.vdot(tx.update(jax.tree.map(jnp.sin, g), state, params)[0], towards)

    both = jax.jit(jax.value_and_grad(moved, 2))
    if not entry.differentiable:
        with pytest.raises(TypeError, match="cannot be differentiated"):
            both(params, grads, 0.0)
        return
    slope = both(params, grads, 0.0)[1]
    assert np.isfinite(both(params, optax.tree.zeros_like(grads), 0.0)[1])
    assert slope != 0
    if entry.dtype == jnp.float16:  # Rounding has the derivative of what it rounds.
        h.assert_close(both(h.tree(0, entry.dtype), grads, 0.0)[1], slope, 1e-3)
    if not entry.rounds_at_random:
        ahead, behind = (both(params, grads, x)[0] for x in (1e-4, -1e-4))
        h.assert_close(slope, (ahead - behind) / 2e-4, 1e-3)


@pytest.mark.slow
def test_eager_steps_keep_the_state_type_and_compile_only_at_first(tx, params):
    grads, start = h.sparse_gradients(1)[0], tx.init(params)
    state = tx.update(grads, start, params)[1]
    state = tx.update(grads, state, params)[1]
    with h.compilations() as seen:
        tx.update(grads, state, params)
    assert not seen
    assert types(state) == types(start)


def test_a_misshapen_gradient_raises_with_its_path(tx, params):
    grads = {**params, "kernel": jnp.ones((1, 4))}
    with pytest.raises(ValueError, match=r"'kernel' has shape \(1, 4\)"):
        jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_traces_under_strict_dtype_promotion(entry, params, kind):
    if entry is TABLE["adamw"]:
        entry = entry._replace(make=ox.adamw)  # That row's own schedule divides by an integer.
    (grads,) = h.sparse_gradients(1) if kind == "sparse" else h.gradients(1)

    def step(params, grads):
        tx = entry.make(entry.rate)
        params, state = ox.catch_up(params, tx.init(params), {"table": jnp.arange(2)})
        updates, state = tx.update(grads, state, params, weight=2.0)
        return updates, ox.reset_rows(tx, params, state, {"table": [1]}, {"table": 0.0})

    expected = jax.eval_shape(step, params, grads)
    with jax.numpy_dtype_promotion("strict"):
        assert jax.tree.leaves(jax.eval_shape(step, params, grads)) == jax.tree.leaves(expected)
