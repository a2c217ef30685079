import jax.numpy as jnp
import numpy as np
import pytest

import optaxx as ox
from tests import helpers as h

INNER = ox.dynamic_loss_scale(ox.master_weights(ox.lazy(ox.adam(0.01))), init_scale=8)
TX = ox.track_leaf_norms(INNER)


def norms(tree):
    return {k: np.linalg.norm(np.asarray(x, float)) for k, x in tree.items()}


def test_the_norms_are_those_of_what_happened():
    params, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(1)
    end, state = h.run(TX, params, grads)
    seen = ox.leaf_norms(state)
    h.assert_close(end, h.run(INNER, params, grads)[0], 0, 0)
    h.assert_close(seen["grad_norm"], {k: x / 8 for k, x in norms(h.densify(grads[0])).items()})
    h.assert_close(seen["weight_norm"], norms(params))
    changes = {k: np.asarray(end[k], float) - np.asarray(params[k], float) for k in end}
    h.assert_close(seen["update_norm"], norms(changes))


def test_the_leaves_of_the_last_overflow_are_remembered():
    grads = h.sparse_gradients(3)
    grads[0]["bias"] *= jnp.nan
    grads[1]["table"] *= jnp.inf
    steps = [ox.leaf_norms(state)["overflowed"] for _, state in h.history(TX, h.tree(), grads)]
    assert [[k for k in x if x[k]] for x in steps] == [["bias"], ["table"], ["table"]]


def test_a_state_without_norms_raises():
    with pytest.raises(ValueError, match="track_leaf_norms"):
        ox.leaf_norms(INNER.init(h.tree()))
