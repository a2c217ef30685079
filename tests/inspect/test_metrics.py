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
