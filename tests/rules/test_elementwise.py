"""A new rule needs only its state, its slots and its formula."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._precision.storage.formats import Slot
from optaxx._rules import moments
from optaxx._rules.elementwise import elementwise
from optaxx._state import base, traits
from optaxx._state.traits import Means, Squares
from optaxx.interop import export_state, import_state
from tests import helpers as h


@base.state
class LionState(NamedTuple):
    count: jax.Array
    mu: Means

    def traits(self):
        return traits.of_rule(self.count)


def scale_by_lion(b1=0.9, b2=0.99, state_dtype=None):
    def direction(step):
        return jnp.sign(moments.average(step.old[0], step.gradient, b1))

    return elementwise(LionState, {"mu": moments.mean(b2)}, lambda t: direction, state_dtype)


@pytest.mark.parametrize("wrap", [ox.lazy, ox.skip_nonfinite])
def test_lion(wrap):
    grads = h.sparse_gradients(4)
    ours = ox.skip_nonfinite(wrap(scale_by_lion()))
    end, state = h.run(ours, h.tree(), [*grads, {**grads[0], "bias": grads[0]["bias"] / 0}])
    stock = grads if wrap is ox.lazy else h.densify(grads)
    chex.assert_trees_all_equal(end, h.run(wrap(optax.scale_by_lion()), h.tree(), stock)[0])
    assert ox.metrics(state)["step"] == 4


def test_an_integer_gradient_with_no_parameters_raises():
    tx = scale_by_lion()
    with pytest.raises(TypeError, match="'w' holds integers"):
        tx.update({"w": jnp.ones(2, int)}, tx.init({"w": jnp.ones(2)}))


@base.state
class OddNamesState(NamedTuple):
    count: jax.Array
    nu: Means
    betas: Squares
    table: jax.Array

    def traits(self):
        return traits.of_rule(self.count)


def odd_names(state_dtype=None):
    """Adam with no bias correction, whose fields have the names of other things."""
    slots = {"nu": moments.mean(0.9), "betas": Slot(lambda v, g: moments.average(v, g * g, 0.99))}

    def direction(step):
        return -step.new[0] / (jnp.sqrt(step.new[1]) + 1e-8)

    def settings():
        return {"table": jnp.arange(64.0)}

    return elementwise(OddNamesState, slots, lambda t: direction, state_dtype, settings=settings)


@pytest.mark.parametrize("way", ["state_dtype", "compact_state", "import"])
def test_int8_state_is_right_whatever_the_fields_are_called(way):
    weights = jnp.zeros((64, 64))
    grads = list(np.random.default_rng(0).standard_normal((6, 64, 64), "f"))
    tx = ox.compact_state(odd_names()) if way == "compact_state" else odd_names(jnp.int8)
    if way == "import":
        start, state = h.run(odd_names(), weights, grads[:3])
        saved = export_state(state, weights, "optaxx")
        with pytest.warns(UserWarning, match="cast from float32 to int8"):
            state = import_state(saved, tx.init(weights), weights, "optaxx", strict=False)
        actual, state = h.run(tx, start, grads[3:], state)
    else:
        actual, state = h.run(tx, weights, grads)

    expected, _ = h.run(odd_names(), weights, grads)
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
    assert optax.tree.get(state, "betas").codes.dtype == jnp.uint8


def test_a_slot_that_its_state_does_not_declare_raises():
    with pytest.raises(TypeError, match="OddNamesState must declare 'table' as Means"):
        elementwise(OddNamesState, {"table": moments.mean(0.9)}, None, None)
