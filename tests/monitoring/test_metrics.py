import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from tests import helpers as h


def test_metrics_of_stock_chains():
    tx = optax.inject_hyperparams(optax.adam)(0.5)
    assert ox.metrics(h.run(tx, h.tree(), h.gradients(2))[1]) == {"learning_rate": 0.5, "step": 2}
    assert ox.metrics(optax.sgd(0.1).init(h.tree())) == {}


@pytest.mark.parametrize(
    "rule", [optax.lion, optax.adafactor, optax.adan, optax.amsgrad, optax.contrib.ademamix]
)
def test_the_step_of_any_stock_rule_that_counts_its_steps(rule):
    assert ox.metrics(h.run(rule(0.1), h.tree(), h.gradients(3))[1]) == {"step": 3}


W = {"a": jnp.array([4.0]), "b": jnp.array([3.0])}
LABELS = {"a": "x", "b": "y"}
ONLY_A = {"a": True, "b": False}
ONLY_B = {"a": False, "b": True}
THOUSANDTH = ox.scale_by_learning_rate(1e-3, flip_sign=False)


def logged(tx, name):
    found = ox.metrics(h.run(tx, W, [W] * 2)[1])
    return {key: float(x) for key, x in found.items() if key.partition("/")[0] == name}


def clipped(rate):
    return optax.chain(ox.clip_by_global_norm(1.0), ox.adam(rate))


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.chain(ox.sgd(0.1), THOUSANDTH), {"": 1e-4}),
        (optax.chain(ox.sgd(0.1), ox.scale_by_momentum()), {"": 0.1}),
        (optax.chain(ox.sgd(0.1), optax.scale_by_schedule(lambda _: 1e-3)), {}),
        (optax.chain(optax.scale_by_schedule(lambda _: 1e-3), ox.sgd(0.1)), {}),
        (optax.chain(ox.sgd(0.1), optax.scale(1e-3)), {}),
        (optax.inject_hyperparams(optax.adamw)(0.1), {"": 0.1}),
        (optax.partition({"x": ox.lamb(0.25), "y": ox.sgd(0.5)}, LABELS), {"/x": 0.25, "/y": 0.5}),
        (optax.partition({"x": ox.lamb(0.25), "y": optax.sgd(0.5)}, LABELS), {"/x": 0.25}),
        (
            optax.chain(optax.partition({"x": ox.sgd(1.0), "y": ox.sgd(2.0)}, LABELS), THOUSANDTH),
            {"/x": 1e-3, "/y": 2e-3},
        ),
        (
            optax.chain(optax.masked(ox.sgd(0.1), ONLY_A), optax.masked(ox.sgd(0.2), ONLY_B)),
            {"/0": 0.1, "/1": 0.2},
        ),
        (
            ox.param_groups(ox.sgd, [{"mask": "a", "lr_scale": [0.5]}], learning_rate=0.1),
            {"/defaults": 0.1},
        ),
        (ox.muon(0.02, adam_learning_rate=0.5), {"/muon": 0.02, "/rest": 0.5}),
    ],
)
def test_a_logged_rate_is_the_one_that_was_applied(tx, expected):
    expected = {f"learning_rate{label}": rate for label, rate in expected.items()}
    assert logged(tx, "learning_rate") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (
            ox.param_groups(clipped, [{"mask": "a", "rate": 0.1}], rate=0.01),
            {"/group0": 4, "/defaults": 3},
        ),
        (ox.skip_nonfinite(optax.masked(clipped(0.1), ONLY_A)), {"": 5, "/0": 4}),
        (optax.chain(ox.sgd(0.1), ox.clip_by_global_norm(1.0)), {}),
        (ox.skip_nonfinite(ox.recipes.popart("sgd", loss_scaling=2)), {"": 2.5}),
    ],
)
def test_a_logged_norm_is_that_of_the_gradient(tx, expected):
    expected = {f"grad_norm{label}": norm for label, norm in expected.items()}
    assert logged(tx, "grad_norm") == pytest.approx(expected)


def test_groups_that_step_on_different_calls_have_their_own_counts():
    tx = optax.partition({"x": ox.accumulate(ox.sgd(0.1), 2), "y": ox.sgd(0.1)}, LABELS)
    assert logged(tx, "step") == {"step/x": 1, "step/y": 2}


def test_an_overflow_after_a_spike_is_no_spike():
    tx = ox.skip_nonfinite(ox.skip_spikes(ox.sgd(0.1), history=5))
    steps = h.history(tx, 0.0, [1.0, 1.0, 100.0, jnp.inf])
    assert [bool(ox.metrics(state)["spike"]) for _, state in steps] == [False, False, True, False]
