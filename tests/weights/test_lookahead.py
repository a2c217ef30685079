import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxx as ox
from tests import helpers as h
from tests import models

OURS = ox.lookahead(ox.adam(0.01), sync_period=3, slow_step_size=0.25)


def reference(params, grads):
    tx = optax.lookahead(optax.adam(0.01), 3, 0.25)
    return h.run(tx, optax.LookaheadParams.init_synced(params), grads)[0].fast


def test_agrees_with_optax_and_starts_from_weights_loaded_after_init():
    end, _ = h.run(OURS, h.tree(), h.gradients(8), state=OURS.init(h.tree(99)))
    h.assert_close(end, reference(h.tree(), h.gradients(8)))


def test_inside_accumulation_master_weights_and_a_loss_scale():
    tx = ox.dynamic_loss_scale(
        ox.master_weights(optax.MultiSteps(OURS, 2)), init_scale=1, min_scale=1
    )
    params, grads = h.tree(0, jnp.float16), h.gradients(7)
    calls = [g for g in grads for _ in range(2)]
    calls.insert(5, optax.tree.scale(jnp.nan, grads[0]))
    master = optax.tree.get(h.run(tx, params, calls)[1], "master")
    h.assert_close(master, reference(optax.tree.cast(params, "float32"), grads))


def test_inside_an_nnx_optimizer():
    model = models.Nnx()
    start = jax.tree.map(jnp.copy, nnx.state(model))
    optimizer = nnx.Optimizer(model, OURS, wrt=nnx.Param)
    for _ in range(4):
        optimizer.update(model, start)
    h.assert_close(nnx.state(model), reference(start, [start] * 4))


def test_extra_arguments_reach_the_inner_rule():
    tx, w = ox.lookahead(optax.polyak_sgd(), sync_period=1), jnp.array([2.0])
    h.assert_close(tx.update(w, tx.init(w), w, value=2.0)[0], -0.5)


@pytest.mark.parametrize("inner", [ox.skip_nonfinite(ox.adam()), ox.deferred_momentum(0.1)])
def test_refuses_what_hides_steps_from_it(inner):
    with pytest.raises(ValueError, match="lookahead"):
        ox.lookahead(inner).init(h.tree())
