"""A link of ours on the wrong side of the rate raises, in a bare chain too."""

import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from optaxx._state.checks import link_order
from optaxx.interop import export_state, import_state
from tests import helpers as h

W = h.tree()
HALF = h.tree(0, jnp.bfloat16)
RATE = ox.scale_by_learning_rate(1e-3)
FACTOR = ox.scale_by_learning_rate(0.5, flip_sign=False)
DECAY = ox.add_decay(0.1)
ONLY_BIAS = {"bias": True, "kernel": False, "table": False}
NOT_BIAS = {"bias": False, "kernel": True, "table": True}


def step(*links, params=W, grads=W):
    tx = optax.chain(*links)
    return jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (ox.scale_by_trust_ratio(), "cancel it"),
        (ox.scale_by_adamax(), "cancel it"),
        (ox.scale_by_adagrad(), "cancel it"),
        (ox.skip_nonfinite(ox.accumulate(ox.scale_by_adam(), 2)), "cancel it"),
        (ox.per_layer(ox.scale_by_radam(), "kernel", rest=optax.identity()), "cancel it"),
        (DECAY, "grow the weights"),
        (RATE, "uphill"),
        (ox.deferred_momentum(0.1), "uphill"),
    ],
)
def test_what_may_not_follow_the_rate(link, message):
    with pytest.raises(ValueError, match=f"{message}.*The order is"):
        step(ox.adamax(1e-3), link)


@pytest.mark.parametrize(
    "before",
    [
        optax.chain(RATE, ox.scale_by_momentum(), ox.clip_by_norm(1.0), ox.scale_on_plateau()),
        ox.skip_nonfinite(ox.lazy(RATE)),
        ox.accumulate(RATE, 2),
        ox.per_layer(RATE, "kernel", rest=optax.identity()),
        ox.compact_state(ox.adam()),
        ox.param_groups(ox.sgd, [], learning_rate=0.1),
        optax.masked(RATE, ONLY_BIAS),
        ox.muon(0.1),
        ox.recipes.deberta(10),
    ],
)
def test_the_rate_is_seen_through_our_links_and_wrappers(before):
    with pytest.raises(ValueError, match="grow the weights"):
        step(before, DECAY, grads=h.sparse_gradients(1)[0])


def test_the_order_is_checked_outside_jit_too():
    tx = optax.chain(RATE, DECAY)
    with pytest.raises(ValueError, match="grow the weights"):
        tx.update(W, tx.init(W), W)


@pytest.mark.parametrize(
    "links",
    [
        (RATE, ox.scale_by_momentum(), ox.clip_by_global_norm(1.0), ox.scale_on_plateau(), FACTOR),
        (ox.scale_by_adam(), FACTOR, DECAY, ox.scale_by_learning_rate(1.0)),
        (ox.adam(1.0), ox.scale_by_trust_ratio(), FACTOR),
        (ox.sgd(0.1), optax.scale(-1.0), ox.adam()),
        (optax.masked(ox.adam(), ONLY_BIAS), optax.masked(ox.lamb(), NOT_BIAS)),
        (optax.masked(RATE, ONLY_BIAS), ox.add_decay(0.1, mask=NOT_BIAS)),
        (RATE, ox.add_decay(0.0)),
        (ox.master_weights(ox.adam()), ox.scale_on_plateau()),  # Float32 weights have no master.
    ],
)
def test_right_orders_run(links):
    assert step(*links)


def test_one_gradient_may_serve_many_steps():
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.sgd(0.1))
    for grads in (
        W,
        {
            "table": ox.sparse_value_and_grad(
                lambda t: ox.embedding_bag(t, [[1, 2]], [[0.5, 2.0]]).sum(), True
            )(W["table"])[1]
        },
    ):
        params = {name: W[name] for name in grads}
        first, second = (tx.update(grads, tx.init(params), params)[0] for _ in range(2))
        h.assert_close(h.densify(first), h.densify(second))


@pytest.mark.parametrize(
    "link",
    [RATE, FACTOR, DECAY, ox.clip_by_value(-1, 1), ox.scale_by_momentum(), ox.scale_on_plateau()],
)
@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        (ox.master_weights, "master_weights"),
        (ox.stochastic_rounding, "stochastic_rounding"),
        (ox.lookahead, "lookahead"),
    ],
)
def test_no_link_changes_a_final_update(wrapper, name, link):
    with pytest.raises(ValueError, match=f"Put it inside {name}"):
        step(wrapper(ox.scale_by_adam()), link, params=HALF)


def test_lookahead_does_not_change_the_update_of_master_weights():
    with pytest.raises(ValueError, match="Put master_weights outside"):
        ox.lookahead(ox.master_weights(ox.adam())).init(HALF)


@pytest.mark.parametrize(
    ("wrong", "mended", "params"),
    [
        ((ox.adamax(1e-3), DECAY), (ox.adamax(1e-3, weight_decay=0.1),), W),
        ((ox.adamax(1e-3), RATE), (ox.adamax(1e-3), FACTOR), W),
        (
            (ox.adamax(1e-3), ox.scale_by_trust_ratio()),
            (ox.scale_by_adamax(), ox.scale_by_trust_ratio(), RATE),
            W,
        ),
        (
            (ox.master_weights(ox.scale_by_adam()), RATE),
            (ox.master_weights(optax.chain(ox.scale_by_adam(), RATE)),),
            HALF,
        ),
    ],
)
def test_a_refused_runs_state_goes_whole_into_the_mended_chain(wrong, mended, params):
    old = jax.tree.map(lambda x: x + 1, optax.chain(*wrong).init(params))
    saved = export_state(old, params, "optaxx")
    new = import_state(saved, optax.chain(*mended).init(params), params, "optaxx")
    chex.assert_trees_all_equal(export_state(new, params, "optaxx"), saved)


def test_a_note_keeps_no_update_alive():
    update, _ = RATE.update(W["bias"], RATE.init(W["bias"]))
    assert link_order.known(update).descends
    reference = weakref.ref(update)
    del update
    gc.collect()
    assert reference() is None
