import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests import models


def rows(*args, **kwargs):
    return {name: rest for name, *rest in map(str.split, ox.summary(*args, **kwargs).splitlines())}


def test_every_column():
    groups = [{"mask": "bias", "frozen": True}, {"mask": "table", "weight_decay": 0.0}]
    rate = ox.warmup_schedule(1e-5, 10**6, warmup_steps=10**4)
    inner = ox.param_groups(ox.adam, groups, learning_rate=rate, weight_decay=0.01)
    tx = ox.dynamic_loss_scale(ox.master_weights(ox.prune(ox.lazy(inner), 50, mask="kernel")))
    table = rows(tx, h.tree(0, jnp.float16), sparse="table")
    assert table["bias"] == ["float16[4]", "frozen", "no", "-", "16", "B"]
    assert table["kernel"] == ["float16[8,4]", "dense", "yes", "50%", str(32 * 13), "B"]
    assert table["table"] == ["float16[16,4]", "sparse", "no", "-", str(64 * 12), "B"]


@pytest.mark.parametrize("make", models.MODELS)
def test_stock_optax_and_every_kind_of_model(make):
    model = make()
    table = rows(optax.adamw(0.1), model.params)
    assert table[model.kernel][1:] == ["dense", "yes", "-", "96", "B"]


def test_states_print_briefly():
    tx = ox.dynamic_loss_scale(optax.chain(optax.scale_by_adam(), ox.sgd(0.5, 0.9)))
    params = {"a": jnp.ones((100, 100)), "b": jnp.ones(100)}
    lines = repr(tx.init(params)).splitlines()
    assert lines[:2] == ["LossScaleState(", "  loss_scale=16384.0,"]
    assert (
        "      ScaleByAdamState(count=0, mu=<2 arrays, 40.4 kB>, nu=<2 arrays, 40.4 kB>)," in lines
    )
    assert len(lines) < 25 and max(map(len, lines)) <= 100
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(tx.init, params))
    assert repr(jax.device_get(tx.init(params))).splitlines() == lines


def test_a_state_under_nnx_prints_its_scalars():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.dynamic_loss_scale(ox.adam()), wrt=nnx.Param)
    assert "loss_scale=16384.0," in repr(optimizer.opt_state)
    assert "mu=<2 arrays, 36 B>" in repr(optimizer.opt_state)


def test_shapes_can_stand_in_for_the_weights():
    tx, params = ox.master_weights(ox.lazy(ox.adamw(0.1))), h.tree(0, jnp.bfloat16)
    shapes = jax.eval_shape(lambda: params)
    assert ox.summary(tx, shapes, sparse="table") == ox.summary(tx, params, sparse="table")
    assert rows(ox.prune(tx, 50), shapes)["kernel"][3] == "?"


def test_lamb_is_told_from_adam():
    params = {"bias": jnp.ones(2), "kernel": jnp.ones((2, 2))}
    tx = optax.chain(ox.scale_by_adam(), ox.scale_by_trust_ratio(mask="kernel"))
    _, bias, kernel, _ = ox.summary(tx, params).splitlines()
    assert bias.endswith("Adam") and kernel.endswith("Adam, trust ratio")


def test_batch_norms_statistics_are_not_listed_as_trained():
    text = ox.summary(ox.adam(), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    assert [line.split()[0] for line in text.splitlines()] == ["path", "bias", "scale", "total"]


def test_it_speaks_of_the_kernels_only_if_a_step_is_sparse():
    assert "Sparse steps" not in ox.summary(ox.adam(), h.tree(), sparse="table")
    assert "Sparse steps" in ox.summary(ox.lazy(ox.adam()), h.tree(), sparse="table")
