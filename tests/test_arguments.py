import jax.numpy as jnp
import numpy as np
import pytest

import optaxx as ox
from tests import helpers as h

SGD = {"learning_rate": 0.1}
SCALE = {"inner": ox.sgd(0.1)}
WARMUP = {"peak": 1.0, "total_steps": 10}
BAD = [
    (ox.adam, {}, {"b1": 1.0, "b2": -0.1, "eps": -1, "learning_rate": np.nan}),
    (ox.adam, {}, {"weight_decay": -1, "l2_decay": np.inf, "l1_decay": "0.1", "mask": "("}),
    (ox.adam, {}, {"state_dtype": jnp.float16, "b1": np.float32(2), "b2": jnp.ones(2)}),
    (ox.adamax, {}, {"eps_placement": "inside", "b2": 1}),
    (ox.scale_by_radam, {}, {"threshold": 3}),
    (ox.lamb, {}, {"max_weight_norm": 0, "adapt_mask": "["}),
    (ox.sgd, SGD, {"momentum": 1.5, "nesterov": True, "dampening": 0.5}),
    (ox.sgd, {**SGD, "momentum": 0.9, "nesterov": True}, {"dampening": 0.5}),
    (ox.sparse_momentum, SGD, {"rescale_grad": -1}),
    (ox.clip_by_global_norm, {}, {"max_norm": 0}),
    (ox.clip_by_norm, {}, {"max_norm": -1}),
    (ox.clip_by_value, {"high": 1}, {"low": 2}),
    (ox.dynamic_loss_scale, SCALE, {"init_scale": 2.0**-20, "growth_interval": 2.5}),
    (ox.dynamic_loss_scale, SCALE, {"growth_factor": 0.5, "backoff_factor": 2}),
    (ox.dynamic_loss_scale, SCALE, {"min_scale": 0, "max_scale": 1e39, "inner": ox.adam}),
    (ox.warmup_schedule, WARMUP, {"warmup_steps": 10, "warmup_fraction": 2, "decay": "exp"}),
    (ox.warmup_schedule, WARMUP, {"total_steps": 0, "peak": -1, "warmup_steps": 0.1}),
    (ox.warmup_schedule, {**WARMUP, "warmup_steps": 1}, {"warmup_fraction": 0.1}),
    (ox.warmup_schedule, {**WARMUP, "decay": "constant"}, {"end": 0.1}),
]


@pytest.mark.parametrize(
    ("factory", "valid", "name", "value"),
    [(f, valid, k, v) for f, valid, bad in BAD for k, v in bad.items()],
)
def test_a_bad_argument_raises_with_its_name(factory, valid, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        factory(**{**valid, name: value})


def test_a_missing_leaf_is_named():
    tx, params = ox.adam(), h.tree()
    with pytest.raises(ValueError, match="only one has 'bias'"):
        tx.update({k: v for k, v in params.items() if k != "bias"}, tx.init(params))


@pytest.mark.parametrize("tx", [ox.add_decay(0.1), ox.lamb(), ox.master_weights(ox.adam())])
def test_missing_parameters_are_asked_for(tx):
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(h.tree(), tx.init(h.tree()))


def test_a_name_that_only_optax_has_points_there():
    with pytest.raises(AttributeError, match=r"Use optax\.chain, which"):
        _ = ox.chain
    with pytest.raises(AttributeError, match=r"Use optax\.losses\.squared_error"):
        _ = ox.losses.squared_error
    with pytest.raises(AttributeError, match=r"no attribute 'chian'\.$"):
        _ = ox.chian
