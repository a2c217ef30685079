"""Frozen float8 weights, and the statistics of Flax's float8 layers."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import optaxx as ox
from tests import helpers as h

STATISTICS = "_overwrite_with_gradient"
GROUPS = ox.param_groups(ox.sgd, [{"mask": "base", "frozen": True}], learning_rate=1.0)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
@pytest.mark.parametrize(
    "tx",
    [ox.train_only(ox.sgd(1.0), "lora"), GROUPS, ox.skip_nonfinite(GROUPS)],
    ids=["train_only", "groups", "guarded groups"],
)
def test_a_frozen_float8_base_stays_as_it_is(tx, dtype):
    params = {"base": jnp.array([1.5, 0], dtype), "lora": jnp.ones(2)}
    end, _ = h.run(tx, params, [params])
    chex.assert_trees_all_equal(end, params | {"lora": jnp.zeros(2)}, strict=True)


@pytest.fixture(scope="module")
def variables_and_grads():
    model, x = (
        nn.Dense(2, use_bias=False, dot_general_cls=nn.Fp8DirectDotGeneralOp),
        jnp.ones((1, 2)),
    )
    with jax.numpy_rank_promotion("allow"):
        variables = jax.jit(model.init)(jax.random.key(0), x)
        return variables, jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)


@pytest.mark.parametrize(
    "tx",
    [
        ox.clip_by_global_norm(0.1),
        ox.clip_by_norm(0.1),
        ox.clip_by_value(-0.1, 0.1),
        ox.dynamic_loss_scale(ox.skip_spikes(ox.clip_by_global_norm(1e-5))),
    ],
)
def test_statistics_are_neither_clipped_nor_unscaled_nor_counted(tx, variables_and_grads):
    variables, grads = variables_and_grads
    out, state = jax.jit(tx.update)(grads, tx.init(variables), variables)
    chex.assert_trees_all_equal(out[STATISTICS], grads[STATISTICS])
    alone = jax.jit(tx.update)(grads["params"], tx.init(variables["params"]), variables["params"])
    h.assert_close((out["params"], state), alone, atol=0)


def test_summary_names_statistics_that_would_be_trained(variables_and_grads):
    variables = variables_and_grads[0]
    assert "would be trained as weights" in ox.summary(ox.sgd(0.1), variables)
    assert "trained as" not in ox.summary(ox.train_only(ox.sgd(0.1), "^params"), variables)
