import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.core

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
        trees = before, dense, (params, state.inner_state)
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
        (optax.MultiSteps(ox.adam(), 2), "MultiSteps"),
        (optax.apply_every(2), "apply_every"),
        (ox.lookahead(ox.adam()), "lookahead would sync only"),
    ],
)
def test_refuses_state_that_it_cannot_slice(inner, message):
    with pytest.raises(ValueError, match=message):
        h.run(ox.lazy(inner), h.tree(), h.sparse_gradients(1))


SPARSE_ADAM = h.cases("torch_sparse_adam")


@pytest.mark.parametrize("name", SPARSE_ADAM)
def test_differs_from_torch_sparse_adam_in_eps_alone(name, x64):
    case = SPARSE_ADAM[name]
    lr, b1, b2, eps = case["hyper"].values()
    shape = np.shape(case["params"]["w"])
    grads = [{"w": ox.IndexedSlices(s["index"], s["grads"]["w"], shape)} for s in case["steps"]]
    adam = optax.inject_hyperparams(ox.adam)(
        lr, b1, b2, lambda n: eps / (1 - b2 ** (n + 1.0)) ** 0.5
    )
    h.replay(ox.lazy(adam), case, "float64", grads)
    if name == "defaults":  # Here eps is too small to matter.
        h.replay(ox.lazy(ox.adam()), case, "float32", grads)
