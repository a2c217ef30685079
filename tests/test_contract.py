"""What every transformation promises. `devices/` adds the sharded part."""

import pickle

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


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_converges_under_jit_and_scan(tx):
    start, target = h.tree(0), h.tree(1)

    def step(carry, _):
        return h.stepper(tx)(*carry, optax.tree.sub(carry[0], target)), None

    (end, _), _ = jax.jit(lambda c: jax.lax.scan(step, c, length=300))((start, tx.init(start)))
    before, after = (optax.tree.norm(optax.tree.sub(p, target)) for p in (start, end))
    assert after < 0.1 * before


@pytest.mark.core
def test_compiles_once_takes_unknown_keywords_and_can_be_donated(tx):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, unknown=1.0)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    params = h.tree()
    state = tx.init(params)
    for grads in h.gradients(2):
        params, state = step(params, state, grads)
    assert ox.metrics(state)["step"] == 2


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.in_turn("dtype")
def test_keeps_its_state_type_and_gives_wide_updates(tx, dtype, x64):
    params, grads = h.tree(0, dtype), h.tree(1, dtype)
    state = tx.init(params)
    updates, after = tx.update(grads, state, params)
    assert types(after) == types(state)
    assert types(jax.jit(tx.update).eval_shape(grads, state, params)[1]) == types(state)
    for leaf in jax.tree.leaves(updates):
        assert leaf.dtype == jnp.promote_types(dtype, jnp.float32)
        assert np.isfinite(leaf).all()


@pytest.mark.exhaustive
def test_takes_a_schedule_and_agrees_with_itself_when_injected(entry, tx):
    def schedule(count):
        return jnp.asarray(entry.rate)

    expected, _ = h.run(tx, h.tree(), h.gradients(7))
    injected = optax.inject_hyperparams(entry.make)(entry.rate)
    for other in [injected, entry.make(schedule)] if entry.takes_schedule else [injected]:
        h.assert_close(h.run(other, h.tree(), h.gradients(7))[0], expected, 1e-5, 1e-5)


@pytest.mark.exhaustive
def test_accumulates_under_multisteps(tx):
    grads = h.gradients(1)
    (halfway, _), (end, _) = h.history(optax.MultiSteps(tx, 2), h.tree(), grads * 2)
    chex.assert_trees_all_equal(halfway, h.tree())
    h.assert_close(end, h.run(tx, h.tree(), grads)[0])


def test_map_params_finds_exactly_the_weight_shaped_state(tx):
    state = tx.init(h.tree())
    shapes = {shape[:n] for shape in h.SHAPES.values() for n in (1, 2)}  # Or one number a row.
    marked = optax.tree.map_params(tx, lambda _: "weight", state)
    for (path, x), mark in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(marked), strict=True
    ):
        by_path = x.dtype == "int32" or "trust_ratios" in str(path)
        assert isinstance(mark, str) == (x.shape in shapes and not by_path)


def test_initialises_from_shapes(entry, tx):
    params = h.tree(0, jnp.bfloat16)
    shapes = jax.eval_shape(lambda: params)
    state = jax.eval_shape(tx.init, shapes) if entry.reads_weights else tx.init(shapes)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.in_turn("axis")
def test_a_sparse_gradient_means_its_dense_form(entry, tx, axis):
    grads, start = (h.sparse_gradients(4, axis), ox.apply_pruning(h.tree(), tx.init(h.tree())))
    (sparse, _), (dense, _) = (ox.catch_up(*h.run(tx, start, g)) for g in (grads, h.densify(grads)))
    if entry.lazy:
        del sparse["table"], dense["table"]
    h.assert_close(sparse, dense)


def test_a_skipped_step_leaves_no_trace(entry, tx):
    params = h.tree()
    if entry.outermost:
        with pytest.raises(ValueError, match=r"outermost|outside"):
            ox.skip_nonfinite(tx).init(params)
        return
    if "stuck_steps" in ox.metrics(tx.init(params)):
        tx, inner = tx, lambda state: state.skip_state.inner_state
    else:
        tx, inner = ox.skip_nonfinite(tx), lambda state: state.inner_state
    good, bad = h.sparse_gradients(2)
    bad["bias"] *= jnp.inf
    (p1, s1), (p2, s2) = h.history(tx, params, [good, bad])
    chex.assert_trees_all_equal((p1, inner(s1)), (p2, inner(s2)))


@pytest.mark.slow
def test_no_note_is_left_on_the_state(entry, tx):
    params = h.tree()
    if not entry.outermost and "stuck_steps" not in ox.metrics(tx.init(params)):
        tx = ox.skip_nonfinite(tx)
    state = tx.update(h.sparse_gradients(1)[0], tx.init(params), params)[1]
    assert b"verdict" not in pickle.dumps(state)
    assert b"window" not in pickle.dumps(state)


def test_other_leaves_pass_through(tx):
    params = {**h.tree(), "none": None, "ids": jnp.arange(3), "flag": jnp.array(True)}
    float0 = np.zeros((), jax.dtypes.float0)
    grads = {**h.tree(1), "none": None, "ids": jnp.arange(3), "flag": float0}
    updates, _ = tx.update(grads, tx.init(params), params)
    assert updates["none"] is None
    chex.assert_trees_all_equal(updates["ids"], grads["ids"], strict=True)
    assert optax.apply_updates(params, updates)["flag"].item() is True


def test_an_integer_gradient_means_its_value(tx):
    params, whole = h.tree(), {k: jnp.ones(shape, int) for k, shape in h.SHAPES.items()}
    got, expected = (
        tx.update(g, tx.init(params), params) for g in (whole, optax.tree.cast(whole, "float32"))
    )
    chex.assert_trees_all_equal(got, expected, strict=True)


def test_a_gradient_of_none_leaves_that_weights_state_alone(tx):
    params, grads = h.tree(), h.tree(1)
    state = tx.update(grads, tx.init(params), params)[1]
    updates, after = tx.update({**grads, "kernel": None}, state, params)
    assert updates["kernel"] is None
    assert types(after) == types(state)
    for old, new in zip(*map(jax.tree.leaves, (state, after)), strict=True):
        assert old.shape != h.SHAPES["kernel"] or (old == new).all()


@pytest.mark.exhaustive
def test_an_infinite_weight_stays_so(tx):
    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(7)
    params["kernel"] = params["kernel"].at[0, 0].set(-jnp.inf)
    params["table"] = params["table"].at[:, 0].set(-jnp.inf)
    end, state = ox.catch_up(*h.run(tx, params, grads))
    for name, x in end.items():
        np.testing.assert_array_equal(x[~jnp.isfinite(x)], -np.inf, name)
        np.testing.assert_array_equal(jnp.isinf(x), jnp.isinf(params[name]), name)
    assert not any(jnp.isnan(x).any() for x in jax.tree.leaves(state))


@pytest.mark.exhaustive
def test_derivatives_through_an_update(entry, tx, x64):
    params, grads, towards = (h.tree(seed, np.float64) for seed in range(3))

    @jax.jit
    def moved(g, length):
        g = optax.tree.add_scale(g, length, towards)
        state = tx.update(g, tx.init(params), params)[1]
        return optax.tree.vdot(tx.update(jax.tree.map(jnp.sin, g), state, params)[0], towards)

    slope = jax.jit(jax.grad(moved, 1))
    if not entry.differentiable:
        with pytest.raises(TypeError, match="cannot be differentiated"):
            slope(grads, 0.0)
        return
    assert np.isfinite(slope(optax.tree.zeros_like(grads), 0.0))
    assert slope(grads, 0.0) != 0
    if not entry.rounds_at_random:
        h.assert_close(slope(grads, 0.0), (moved(grads, 1e-4) - moved(grads, -1e-4)) / 2e-4, 1e-3)


@pytest.mark.slow
def test_eager_steps_compile_only_at_first(tx):
    params, grads = h.tree(), h.sparse_gradients(1)[0]
    state = tx.update(grads, tx.init(params), params)[1]
    state = tx.update(grads, state, params)[1]
    with h.compilations() as seen:
        tx.update(grads, state, params)
    assert not seen


def test_a_misshapen_gradient_raises_with_its_path(tx):
    params = h.tree()
    with pytest.raises(ValueError, match=r"'kernel' has shape \(1, 4\)"):
        tx.update({**params, "kernel": jnp.ones((1, 4))}, tx.init(params), params)
