import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h
from tests import models


def decayed(mask, params):
    ones, tx = optax.tree.ones_like(params), ox.add_decay(1.0, mask=mask)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), ones)
    return {name for name, x in named(updates).items() if x.any()}


@pytest.mark.parametrize("make", models.MODELS)
def test_every_kind_of_mask_on_every_kind_of_model(make):
    params, _, table, kernel = make()

    def tall(tree):
        return jax.tree.map(lambda x: x.shape[0] == models.ROWS, tree)

    assert decayed(f"^{kernel}$", params) == {kernel}
    assert decayed(tall, params) == decayed(tall(params), params) == {table}
    assert decayed(False, params) == set()


def test_a_prefix_tree_and_list_positions():
    params = {"layers": [h.tree(), h.tree()]}
    assert decayed(r"layers\.1\.bias", params) == {"layers.1.bias"}
    assert decayed({"layers": [True, False]}, params) == {f"layers.0.{k}" for k in h.SHAPES}


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("kernal", "matches no leaf. The paths are 'bias', 'kernel', 'table'"),
        ({"bias": True}, "no entry for the leaf 'kernel'"),
        (dict.fromkeys(h.SHAPES, "yes"), "one boolean a leaf"),
        (dict.fromkeys(h.SHAPES, np.ones(4, bool)), "one boolean a leaf"),
    ],
)
def test_a_bad_mask_raises_at_init(mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ox.adam(mask=mask).init(h.tree())


def test_a_mask_function_sees_a_sparse_leaf_as_one_leaf():
    tx = ox.clip_by_global_norm(1.0, mask=lambda t: jax.tree.map(lambda x: x.ndim > 1, t))
    (grads,), state = h.sparse_gradients(1), tx.init(h.tree())
    h.assert_close(tx.update(grads, state)[1], tx.update(h.densify(grads), state)[1])


def stack():
    inner = ox.lazy(ox.adam(0.1, weight_decay=0.1, mask=r"value\.kernel$"))
    return ox.dynamic_loss_scale(ox.master_weights(inner))


def test_nnx_optimizer_applies_sparse_updates():
    model = models.Nnx()
    model.embed.embedding.set_value(model.embed.embedding[...].astype(jnp.bfloat16))
    params = nnx.as_pure(nnx.state(model))
    rows = ox.IndexedSlices([1, 1, 5], jnp.ones((3, 4)), (models.ROWS, 4))

    def sparsen(tree):
        return jax.tree.map(lambda x: rows if x.shape == rows.shape else x + 1, tree)

    expected, _ = h.run(stack(), params, [sparsen(params)] * 2)
    optimizer, grads = (nnx.Optimizer(model, stack(), wrt=nnx.Param), sparsen(nnx.state(model)))
    step = nnx.jit(lambda optimizer, model, grads: optimizer.update(model, grads))
    for _ in range(2):
        step(optimizer, model, grads)
    h.assert_close(nnx.as_pure(nnx.state(model)), expected)
    assert ox.metrics(optimizer.opt_state)["step"] == 2
    assert ox.scale_loss(1.0, optimizer.opt_state) == 2**14


def test_train_state_applies_sparse_updates():
    tx, grads = ox.sgd(0.1), h.sparse_gradients(1)
    state = TrainState.create(apply_fn=None, params=h.tree(), tx=tx)
    expected, _ = h.run(optax.sgd(0.1), h.tree(), h.densify(grads))
    h.assert_close(state.apply_gradients(grads=grads[0]).params, expected)
