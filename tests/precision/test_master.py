import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h


def test_master_weights_keep_small_steps():
    tx, w = ox.master_weights(ox.adam(1e-4)), jnp.ones(2, jnp.bfloat16)
    end, state = h.run(tx, w, [w] * 1000)
    assert end.tolist() == [jnp.bfloat16(0.9)] * 2
    h.assert_close(state.master, 0.9, 1e-4)
    assert h.run(optax.adam(1e-4), w, [w] * 1000)[0].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("inner", [ox.sgd(0.01), ox.lamb(0.01, weight_decay=0.1)])
def test_master_weights_follow_a_float32_run(inner, dtype):
    params, grads = h.tree(0, dtype), h.sparse_gradients(9)
    params["bias"] = params["bias"].astype(jnp.float32)
    end, state = h.run(ox.master_weights(inner), params, grads)
    expected, _ = h.run(inner, optax.tree.cast(params, jnp.float32), grads)
    assert state.master["bias"] is None
    h.assert_close({**state.master, "bias": end["bias"]}, expected)
    np.testing.assert_array_equal(end["table"], state.master["table"].astype(dtype))


def test_weights_loaded_after_init_are_kept():
    tx, grads = ox.master_weights(ox.sgd(0.01)), h.sparse_gradients(3)
    loaded, stale = h.tree(7, jnp.bfloat16), tx.init(h.tree(0, jnp.bfloat16))
    chex.assert_trees_all_equal(h.run(tx, loaded, grads, stale)[0], h.run(tx, loaded, grads)[0])


def test_weights_cast_after_init_raise():
    tx = ox.master_weights(ox.sgd(0.01))
    with pytest.raises(ValueError, match="'bias' is float16 now"):
        tx.update(h.tree(), tx.init(h.tree()), h.tree(0, jnp.float16))
