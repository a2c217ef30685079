import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.recipes import popart
from tests import helpers as h

CASES = h.cases("popart")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_recorded_runs(name, dtype, x64):
    case = CASES[name]
    state = h.replay(popart(**{"mode": "sgd", **case["hyper"]}), case, dtype)
    assert ox.scale_loss(1.0, state) == case["hyper"]["loss_scaling"]
    for ours, theirs in (("mu", "m"), ("nu", "v"), ("trace", "velocity")):
        if theirs in case["final_state"]:
            tolerance = case["tolerance"][dtype]["state"]
            h.assert_state(optax.tree.get(state, ours), case["final_state"][theirs], tolerance)


@pytest.mark.parametrize("mode", ["ADAMAX", "adamnobias"])
def test_the_unrecorded_modes_follow_their_formulas(mode):
    grads = np.random.default_rng(0).normal(size=(6, 3))
    w, m, v = np.ones(3), 0, 0
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        v = np.maximum(0.999 * v, abs(g)) if mode == "ADAMAX" else 0.999 * v + 0.001 * g * g
        x = m / (1 - 0.9**t) / (v + 0.1) if mode == "ADAMAX" else m / (np.sqrt(v) + 0.1)
        w = w - 0.1 * (x + 0.2 * w)
    h.assert_close(h.run(popart(mode, eps=0.1, weight_decay=0.2), jnp.ones(3), grads)[0], w)


def test_a_cap_of_zero_turns_lamb_into_adam():
    lamb, adam = popart("lamb", max_weight_norm=0), optax.adam(0.1, eps=1e-6)
    h.assert_close(*(h.run(tx, h.tree(), h.gradients(3))[0] for tx in (lamb, adam)), atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "settings", "message"),
    [
        ("adamw", {}, "'SGD', 'Adam', 'AdamNoBias', 'AdaMax', 'Lamb', 'LambNoBias'"),
        ("sgd", {"beta1": 0.9}, "got 'beta1'"),
        ("sgd", {"velocity_scaling": 0}, "velocity_scaling"),
        ("adam", {"weight_decay_mode": "l1"}, "weight_decay_mode"),
        ("adam", {"eps": 0}, "eps"),
    ],
)
def test_bad_settings(mode, settings, message):
    with pytest.raises(ValueError, match=message):
        popart(mode, **settings)
