"""Flax's mutable kinds of variable train as its ordinary ones do."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests import models


def values(tree):
    return [x[...] for x in jax.tree.leaves(tree)]


def train(inner):
    model, ids = models.Nnx(), jnp.array([1, 2, 2])
    tx = ox.dynamic_loss_scale(inner)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def loss(model):
        return ox.scale_loss(jnp.sin(model(ids)).sum(), optimizer.opt_state)

    for _ in range(2):
        optimizer.update(model, ox.sparse_value_and_grad(loss, "embedding")(model)[1])
    params = nnx.state(model, nnx.Param)
    params, state = ox.catch_up(ox.apply_pruning(params, optimizer.opt_state), optimizer.opt_state)
    nnx.update(model, params)
    saved = ox.interop.export_state(optimizer.opt_state, params, "optaxx")
    restored = ox.interop.import_state(saved, optimizer.opt_state, params, "optaxx")
    numbers = values((nnx.state(model), state, restored)), ox.metrics(optimizer.opt_state), saved
    return numbers, ox.summary(tx, nnx.state(model, nnx.Param))


@pytest.mark.parametrize("kind", ["ref", "hijax"])
@pytest.mark.parametrize(
    "inner",
    [
        ox.master_weights(ox.prune(ox.lazy(ox.adam(0.1, weight_decay=0.1, mask="kernel$")), 20)),
        ox.deferred_momentum(0.1),
    ],
)
@pytest.mark.slow
def test_the_result_is_the_same(kind, inner):
    expected, table = train(inner)
    with nnx.var_defaults(**{kind: True}):
        got, same_table = train(inner)
    h.assert_close(got, expected, 0, 0)
    assert same_table == table


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_an_update_refuses_them_clearly(kind):
    params, tx = {"w": nnx.Param(jnp.ones(2), **{kind: True})}, ox.adam()
    with pytest.raises(TypeError, match="needs plain arrays"):
        tx.update(params, tx.init(params), params)
