"""Weights that an import adds to a run, and the checkpoints in which release 0.2 marked them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.interop import marked

ADAMS = {
    "adam": ox.adam(1.0),
    "radam": ox.radam(1.0),
    "bfloat16": ox.adam(1.0, state_dtype=jnp.bfloat16),
    "int8": ox.adam(1.0, state_dtype=jnp.int8),
    "compact": ox.compact_state(ox.adam(1.0)),
    "deferred": ox.deferred_adam(1.0),
}


def steps_of(tx, state, weights, size, count):
    """Returns the state after some equal gradients, and the size of each step."""
    grads = jax.tree.map(lambda x: jnp.full_like(x, size), weights)

    def step(state, _):
        updates, state = tx.update(grads, state, weights)
        return state, jax.tree.map(lambda x: -x.mean(-1), updates)

    return jax.lax.scan(step, state, length=count)


def adam_in_numpy(nu, step, size, count):
    """Returns the steps of a weight whose first moment is zero, in float64."""
    mu = 0
    sizes = []
    for t in range(step + 1, step + count + 1):
        mu = 0.9 * mu + 0.1 * size
        nu = 0.999 * nu + 0.001 * size**2
        sizes.append(mu / (1 - 0.9**t) / np.sqrt(nu / (1 - 0.999**t)))
    return np.array(sizes)


@pytest.mark.parametrize("name", ADAMS)
def test_new_rows_and_leaves_start_from_the_second_moment_of_the_others(name):
    tx = ADAMS[name]
    old = {"table": jnp.zeros((64, 64))}
    new = {"table": jnp.zeros((72, 64)), "head": jnp.zeros((64, 64))}
    state, _ = steps_of(tx, tx.init(old), old, 0.01, 5000)
    saved = export_state(state, old, "optaxx")
    with pytest.warns(UserWarning, match="resized"):
        state = import_state(saved, tx.init(new), new, "optaxx", strict=False)

    _, steps = steps_of(tx, state, new, 0.01, 40)
    expected = adam_in_numpy(0.01**2 * (1 - 0.999**5000), 5000, 0.01, 40)
    h.assert_close(steps["head"].mean(1), expected, 0.05)
    h.assert_close(steps["table"][:, 64:].mean(1), expected, 0.05)
    h.assert_close(steps["table"][:, :64].mean(1), 1, 0.05)


@pytest.fixture(scope="module")
def saved_by_0_2():
    return jax.device_put(pickle.loads((marked.FOLDER / "state.pickle").read_bytes()))


@pytest.mark.parametrize("name", marked.OPTIMIZERS)
def test_an_import_raises_a_marked_moment_to_a_typical_one(name, saved_by_0_2):
    tx, weights = marked.OPTIMIZERS[name], marked.WEIGHTS
    saved = export_state(saved_by_0_2[name], weights, "optaxx")
    assert any((x < 0).any() for key, x in saved.items() if ".nu/" in key)

    state = import_state(saved, tx.init(weights), weights, "optaxx")
    moments = export_state(ox.catch_up(weights, state)[1], weights, "torch", transpose=False)
    h.assert_close(moments["new.exp_avg_sq"], moments["old.exp_avg_sq"].mean(), 0.01)
    _, steps = steps_of(tx, state, weights, 0.01, 100)
    assert steps["new"].min() > 0.1 and steps["new"].max() < 1.05


@pytest.mark.parametrize("name", ["adam", "int8", "deferred"])
def test_a_marked_state_that_is_restored_as_it_is_trains_on(name, saved_by_0_2):
    tx, weights = marked.OPTIMIZERS[name], marked.WEIGHTS
    moments = export_state(saved_by_0_2[name], weights, "torch", transpose=False)
    _, steps = steps_of(tx, saved_by_0_2[name], weights, 0.01, 200)
    expected = adam_in_numpy(abs(moments["new.exp_avg_sq"]).mean(), 2001, 0.01, 200)
    h.assert_close(steps["new"][50:].mean(1), expected[50:], 0.05)


def test_injected_settings_of_lookahead_take_their_new_names(saved_by_0_2):
    w = jnp.zeros(2)
    saved = export_state(saved_by_0_2["lookahead"], w, "optaxx")
    state = import_state(saved, marked.injected_lookahead().init(w), w, "optaxx")
    assert state.hyperparams == {"sync_period": 3, "slow_step_size": 0.25}
