"""`explain` on a mesh."""

import jax
import optax
import pytest
from jax import P

import optaxx as ox
from tests import helpers as h

RULES = {
    "adam": ox.adam(0.01),
    "lazy": ox.lazy(optax.adam(0.01)),
    "muon": ox.muon(0.01, matrices="kernel"),
}


@pytest.mark.parametrize("name", RULES)
def test_it_gives_the_figures_of_one_device(name, mesh):
    tx = ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(5), RULES[name]))
    params, grads = h.tree(), h.sparse_gradients(1)[0]
    expected = ox.explain(tx, grads, tx.init(params), params)
    with jax.set_mesh(mesh):
        specs = {"bias": P(), "kernel": P("data"), "table": P("data")}
        params = jax.device_put(params, specs)
        grads = grads | {"kernel": jax.device_put(grads["kernel"], P("data"))}
        actual = ox.explain(tx, grads, tx.init(params), params)
    assert not actual.findings
    for ours, theirs in zip(actual.leaves, expected.leaves, strict=True):
        assert ours.pop("path") == theirs.pop("path")
        assert ours == pytest.approx(theirs, rel=1e-3)
    assert [x["name"] for x in actual.links] == [x["name"] for x in expected.links]
    h.assert_close(*([x["size"] for x in report.links] for report in (actual, expected)), 1e-3)
