import optax

import optaxx as ox
from tests import helpers as h


def test_metrics_of_stock_chains():
    tx = optax.inject_hyperparams(optax.adam)(0.5)
    assert ox.metrics(h.run(tx, h.tree(), h.gradients(2))[1]) == {"learning_rate": 0.5, "step": 2}
    assert ox.metrics(optax.sgd(0.1).init(h.tree())) == {}
