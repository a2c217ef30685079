import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

INNER = optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(optax.linear_schedule(0.1, 0, 5)))


def mean(grads, weights):
    return jax.tree.map(
        lambda *xs: np.average(np.array(xs, float), 0, weights).astype("float32"), *grads
    )


def train(tx, grads, weights, flushes=()):
    @jax.jit
    def step(params, state, g, weight, flush):
        updates, state = tx.update(g, state, params, weight=weight, flush=flush)
        return optax.apply_updates(params, updates), state

    params, state = h.tree(), tx.init(h.tree())
    for i, (g, weight) in enumerate(zip(grads, weights, strict=True)):
        params, state = step(params, state, g, weight, i in flushes)
    return params, state


@pytest.mark.parametrize("grads", [h.gradients(8, np.float16), h.sparse_gradients(8)])
def test_weighted_windows_and_a_flush(grads):
    weights = [3.0, 100.0, 0.0, 7.0, 2.0, 1.0, 1.0, 5.0]
    end, state = train(ox.accumulate(INNER, 3), grads, weights, flushes=[4])
    means = [mean(h.densify(grads[a:b]), weights[a:b]) for a, b in [(0, 3), (3, 5), (5, 8)]]
    h.assert_close(end, h.run(INNER, h.tree(), means)[0])
    assert ox.metrics(state)["step"] == 3


def test_an_overflow_costs_one_microbatch():
    grads = h.gradients(3)
    grads[1]["bias"] *= jnp.inf
    end, state = train(ox.skip_nonfinite(ox.accumulate(INNER, 2)), grads, [1.0, 5.0, 3.0])
    h.assert_close(end, h.run(INNER, h.tree(), [mean(grads[::2], [1, 3])])[0])
    assert ox.metrics(state)["skipped_steps"] == 1


@pytest.mark.parametrize(
    ("guard", "bad"),
    [(ox.skip_nonfinite, jnp.inf), (lambda tx: ox.skip_spikes(tx, history=5), 100)],
    ids=["overflow", "spike"],
)
def test_a_skipped_microbatch_still_flushes_its_window(guard, bad):
    grads = h.gradients(2)
    grads[1]["bias"] *= bad
    end, state = train(guard(ox.accumulate(INNER, 4)), grads, [2.0, 1.0], flushes=[1])
    h.assert_close(end, h.run(INNER, h.tree(), grads[:1])[0])
    assert ox.metrics(state)["microbatches"] == 0


def test_a_guard_judges_weight_zero_as_usual_if_another_rule_gets_that_gradient():
    tx = ox.skip_nonfinite(optax.chain(ox.scale_by_adam(), ox.accumulate(INNER, 2)))
    _, state = train(tx, [optax.tree.full_like(h.tree(), jnp.nan)], [0.0])
    assert (ox.metrics(state)["skipped_steps"], ox.metrics(state)["microbatches"]) == (1, 0)


def test_an_empty_microbatch_is_no_overflow_to_anything():
    tx = ox.track_leaf_norms(ox.dynamic_loss_scale(ox.accumulate(INNER, 2), growth_interval=2))
    _, state = train(tx, [optax.tree.full_like(h.tree(), jnp.nan)] * 2, [0.0, 0.0])
    assert (ox.metrics(state)["loss_scale"], ox.metrics(state)["skipped_steps"]) == (2**14, 0)
    assert not any(ox.leaf_norms(state)["overflowed"].values())


@pytest.mark.parametrize("rule", [ox.adamw, ox.deferred_adam])
def test_a_window_that_ends_with_none_loses_nothing_and_leaves_an_unused_leaf_alone(rule):
    inner = rule(0.1, weight_decay=0.1)
    tx, params = ox.master_weights(ox.accumulate(inner, 2)), h.tree(0, jnp.bfloat16)
    grads = h.tree(1) | {"table": None}
    end, state = ox.catch_up(*h.run(tx, params, [grads, grads | {"bias": None}]))
    start, halved = optax.tree.cast(params, "float32"), grads | {"bias": grads["bias"] / 2}
    updates = jax.jit(inner.update)(halved, inner.init(start), start)[0] | {"table": 0}
    h.assert_close(ox.get_master_weights(end, state), optax.apply_updates(start, updates))


def test_microbatch_mean_leaves_out_weights_that_are_not_finite_and_takes_huge_ones():
    weights = jnp.array([3e38, 3e38, jnp.inf, jnp.nan])
    h.assert_close(ox.microbatch_mean(lambda x: x, jnp.arange(4.0), weights), 0.5)


def test_a_window_without_tokens_takes_no_step():
    empty = optax.tree.full_like(h.tree(), jnp.nan)  # A mean over no tokens.
    end, state = train(ox.accumulate(INNER, 2), [empty] * 2, [0.0, 0.0])
    chex.assert_trees_all_equal(end, h.tree())
    assert ox.metrics(state)["step"] == 0


def test_the_inner_optimizer_runs_only_when_a_window_ends():
    calls = []
    spy = optax.stateless(lambda g, _: jax.debug.callback(lambda: calls.append(1)) or g)
    jax.block_until_ready(train(ox.accumulate(spy, 3), h.gradients(7), [1.0] * 7))
    assert len(calls) == 2


@pytest.mark.parametrize("wrap", [ox.accumulate, optax.MultiSteps])
def test_grad_norm_is_the_one_that_was_clipped(wrap):
    tx = ox.dynamic_loss_scale(wrap(INNER, 2), init_scale=1)
    _, state = h.run(tx, jnp.zeros(2), [jnp.array([10, 0.1]), jnp.array([-10, 0.1])])
    h.assert_close(ox.metrics(state)["grad_norm"], 0.1)


def test_microbatch_mean_keeps_a_table_sparse():
    params, ids = h.tree(), jnp.array([[1, 2, 2], [2, 5, 7], [0, 0, 0]])
    weights = jnp.array([3.0, 1.0, 0.0])

    def loss(p, ids):
        return jnp.sin(p["table"][ids] + p["bias"][None]).sum() / ids.sum()  # The last is infinite.

    grad = ox.sparse_value_and_grad(loss, "table")
    got = jax.jit(lambda p: ox.microbatch_mean(lambda i: grad(p, i), ids, weights))(params)
    expected = jax.value_and_grad(lambda p: (3 * loss(p, ids[0]) + loss(p, ids[1])) / 4)(params)
    assert h.is_sparse(got[1]["table"])
    h.assert_close(h.densify(got), expected)


def test_a_microbatch_without_weight_touches_no_row():
    table, tx = jnp.ones((4, 2)), ox.lazy(ox.adamw(0.1, weight_decay=0.1))
    grad = ox.sparse_value_and_grad(lambda t, i: t[i].sum(), True)
    _, g = ox.microbatch_mean(lambda i: grad(table, i), jnp.array([[1], [3]]), [1, 0])
    assert (h.run(tx, table, [g])[0][:, 0] != 1).tolist() == [False, True, False, False]


def test_misuse_raises():
    tx, params = ox.accumulate(ox.lazy(ox.adam()), 2), h.tree()
    with pytest.raises(ValueError, match=r"'table' dense.*microbatch_mean"):
        tx.update(h.sparse_gradients(1)[0], tx.init(params), params)
    with pytest.raises(ValueError, match="weight must have shape"):
        tx.update(params, tx.init(params), params, weight=jnp.ones(2))
    with pytest.raises(ValueError, match=r"weights must have shape \(3,\)"):
        ox.microbatch_mean(jnp.sum, jnp.ones((3, 2)), jnp.ones(2))


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(ox.skip_nonfinite(ox.accumulate(INNER, 2)), 2),
        ox.accumulate(optax.MultiSteps(INNER, 2), 2),
        ox.skip_nonfinite(optax.MultiSteps(ox.accumulate(INNER, 2), 2)),
    ],
)
def test_a_window_inside_a_window_is_refused(tx):
    with pytest.raises(ValueError, match="product of their lengths"):
        tx.init(h.tree())
