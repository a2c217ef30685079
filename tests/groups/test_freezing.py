import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests import models

INNER = ox.dynamic_loss_scale(
    ox.master_weights(optax.chain(ox.clip_by_global_norm(1.0), ox.adamw(0.1))), init_scale=1
)
TX = ox.train_only(INNER, "kernel")


@pytest.mark.parametrize("frozen", [jnp.nan, None])
def test_is_the_optimizer_of_the_trained_leaves_alone(frozen):
    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(3)
    params["bias"] = jnp.array([-0.0, 0.0, jnp.inf, 1.5], jnp.bfloat16)
    for g in grads:
        g["bias"] = frozen and jnp.full(4, frozen)
    end, state = h.run(TX, params, grads)
    alone = h.run(INNER, {"kernel": params["kernel"]}, [{"kernel": g["kernel"]} for g in grads])
    chex.assert_trees_all_equal(jax.tree.leaves((end["kernel"], state)), jax.tree.leaves(alone))
    for name in ("bias", "table"):
        np.testing.assert_array_equal(end[name].view("uint16"), params[name].view("uint16"))


def test_a_frozen_gradient_is_not_computed():
    params = {"base": jnp.ones((96, 80)), "kernel": jnp.ones((4, 96))}

    def products(tx):
        def step(params, state, x):
            def loss(p):
                return ox.scale_loss(jnp.tanh(x @ p["kernel"] @ p["base"]).sum(), state)

            return h.stepper(tx)(params, state, jax.grad(loss)(params))

        text = h.compiled(step, params, tx.init(params), jnp.ones((8, 4))).as_text()
        return re.findall(r"= f32\[(?:96,80|80,96)\]\S* (?:dot|custom-call|fusion)", text)

    assert products(INNER)
    assert not products(TX)


@pytest.mark.parametrize("make", models.MODELS)
def test_on_every_kind_of_model(make):
    model = make()
    tx = ox.train_only(ox.adam(0.1), re.escape(model.kernel))
    end, _ = h.run(tx, model.params, [optax.tree.ones_like(model.params)])
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), end, model.params))
    assert sum(moved) == 1 < len(moved)


def test_misuse_raises():
    with pytest.raises(ValueError, match="selects none"):
        ox.train_only(ox.adam(), False).init(h.tree())
    with pytest.raises(ValueError, match="Put train_only outermost"):
        ox.skip_nonfinite(ox.train_only(ox.adam(), "bias")).init(h.tree())
