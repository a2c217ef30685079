import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests import models

ROWS = 5000


def loss(params, ids):
    return jnp.sin(params["table"][ids] @ params["head"] + ids).mean()


def train(tx, params, batches, *, sparse=True, catch_up=True):
    def step(carry, ids):
        params, state = ox.catch_up(*carry, {"table": ids}) if catch_up else carry
        grad = ox.sparse_value_and_grad(
            lambda p: ox.scale_loss(loss(p, ids), state), "table" if sparse else False
        )
        return h.stepper(tx)(params, state, grad(params)[1]), None

    return jax.jit(lambda c: jax.lax.scan(step, c, batches)[0])((params, tx.init(params)))


def problem(steps, dtype=np.float32):
    ids = np.random.default_rng(0).zipf(1.2, (steps, 8)) % ROWS - 3
    return h.tree(0, dtype, {"table": (ROWS, 2), "head": (2,)}), ids


def dense(rate, nesterov=False, l2=0.0):
    return optax.chain(optax.add_decayed_weights(l2), optax.sgd(rate, 0.9, nesterov))


@pytest.mark.parametrize(("nesterov", "l2"), [(True, 1e-2), (False, 0.0), (False, 1e-6)])
@pytest.mark.slow
def test_equals_dense_momentum_over_three_turns_of_the_ring(nesterov, l2, x64):
    def rate(count):
        return 0.002 * (1.5 + jnp.sin(count / 100))

    tx, (params, ids) = (ox.deferred_momentum(rate, nesterov=nesterov, l2_decay=l2), problem(6500))
    wide = optax.tree.cast(params, float)
    exact, _ = train(dense(rate, nesterov, l2), wide, ids, sparse=False)
    h.assert_close(ox.catch_up(*train(tx, wide, ids))[0], exact, 1e-9, 1e-9)

    def error(params):
        return np.abs(params["table"] - exact["table"]).max()

    # In float32 it is as near the exact result as dense momentum is.
    ours, state = ox.catch_up(*train(tx, params, ids))
    assert error(ours) <= 2 * error(train(dense(rate, nesterov, l2), params, ids, sparse=False)[0])
    assert (ox.metrics(state)["stale_rows"], ox.metrics(state)["steps_behind"]) == (0, 0)


def test_composes_with_clipping_and_a_loss_scale_that_overflows():
    def around(inner):
        chain = optax.chain(ox.clip_by_global_norm(0.1), inner)
        return ox.dynamic_loss_scale(chain, growth_interval=3)

    grads = h.sparse_gradients(12)
    grads[5]["bias"] *= jnp.inf
    ours = ox.catch_up(*h.run(around(ox.deferred_momentum(0.1, l2_decay=0.1)), h.tree(), grads))
    h.assert_close(ours[0], h.run(around(dense(0.1, l2=0.1)), h.tree(), h.densify(grads))[0])
    assert ox.metrics(ours[1])["skipped_steps"] == 1


def test_catches_up_master_weights():
    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(9)
    tx = ox.master_weights(ox.deferred_momentum(0.01, l2_decay=0.1))
    some = ox.catch_up(*h.run(tx, params, grads), {"table": jnp.array([[1, 2], [2, 99]])})
    end, state = ox.catch_up(*some)
    expected, _ = h.run(dense(0.01, l2=0.1), optax.tree.cast(params, "float32"), h.densify(grads))
    h.assert_close(state.master, expected)
    h.assert_close(end, optax.tree.cast(state.master, jnp.bfloat16), 0, 0)


def test_sparse_and_dense_gradients_may_alternate():
    grads = h.sparse_gradients(6)
    mixed = [h.densify(g) if i % 3 == 2 else g for i, g in enumerate(grads)]
    ours, state = h.run(ox.deferred_momentum(0.1), h.tree(), mixed)
    h.assert_close(ours, h.run(dense(0.1), h.tree(), h.densify(grads))[0])
    assert ox.metrics(state)["steps_behind"] == 0


def test_forgetting_to_catch_up_shows():
    _, state = train(ox.deferred_momentum(0.1), *problem(20), catch_up=False)
    assert ox.metrics(state)["stale_rows"] > 20
    assert ox.metrics(state)["steps_behind"] == 20


def test_works_with_an_nnx_optimizer():
    def trained(tx, mask):
        model = models.Nnx()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        def catch_up(model, optimizer, indices=None):
            params, optimizer.opt_state = ox.catch_up(
                nnx.state(model), optimizer.opt_state, indices
            )
            nnx.update(model, params)

        @nnx.jit
        def step(model, optimizer, ids):
            catch_up(model, optimizer, {"embed.embedding": ids})
            _, grads = ox.sparse_value_and_grad(lambda m: jnp.sin(m(ids)).sum(), mask)(model)
            optimizer.update(model, grads)

        for ids in ([5, 6], [7, 8], [9, 9], [5, 7]):
            step(model, optimizer, jnp.array(ids))
        catch_up(model, optimizer)
        return nnx.state(model)

    h.assert_close(trained(ox.deferred_momentum(0.01), "embed"), trained(dense(0.01), False))


DEFERRED = ox.deferred_momentum(0.1)


@pytest.mark.parametrize(
    ("tx", "indices", "message"),
    [
        (DEFERRED, {"tabel": [0]}, "indices names 'tabel'"),
        (optax.chain(DEFERRED, optax.scale(0.5)), None, "a later transformation"),
        (optax.conditionally_mask(DEFERRED, lambda n: n > 0), None, "ConditionallyMaskState"),
        (optax.chain(ox.scale_by_trust_ratio(), DEFERRED), None, "trust ratio"),
    ],
)
def test_misuse_raises(tx, indices, message):
    with pytest.raises(ValueError, match=message):
        ox.catch_up(h.tree(), tx.init(h.tree()), indices)


def test_a_gradient_of_none_means_no_step():
    def second_update(tx):
        w = {"a": jnp.ones(3), "b": jnp.ones(3)}
        state = tx.update(w, tx.init(w), w)[1]
        state = tx.update({**w, "b": None}, state, w)[1]
        return tx.update(w, state, w)[0]

    ours, plain = ox.deferred_momentum(0.1, l2_decay=0.5), ox.sgd(0.1, 0.9, l2_decay=0.5)
    h.assert_close(second_update(ours), second_update(plain))


def test_rows_that_are_behind_when_a_gradient_is_none_are_counted():
    tx, w = ox.deferred_momentum(0.1), {"table": jnp.ones(5)}
    state = tx.update({"table": ox.IndexedSlices([3], [1.0], (5,))}, tx.init(w), w)[1]
    seen = ox.metrics(tx.update({"table": None}, state, w)[1])
    assert (seen["stale_rows"], seen["steps_behind"]) == (3, 2)  # Row 0 had its turn.


def test_a_row_that_keeps_missing_its_turn_still_gets_its_steps_and_counts_as_stale():
    tx = ox.deferred_momentum(0.01, 0.9)
    params = {"table": jnp.zeros((4, 1))}

    def step(run, ids):
        params, state = run
        if ids is None:
            return params, tx.update({"table": None}, state, params)[1]
        grads = {"table": ox.IndexedSlices(ids, jnp.ones((len(ids), 1)), (4, 1))}
        return h.stepper(tx)(params, state, grads)

    run = step((params, tx.init(params)), [0, 1, 2, 3])
    run = jax.lax.fori_loop(0, 1024, lambda _, run: step(step(run, [-1]), None), run)
    params, state = ox.catch_up(*run)
    h.assert_close(params["table"], jnp.full((4, 1), -0.1), rtol=1e-4)
    assert ox.metrics(state)["stale_rows"] > 0
