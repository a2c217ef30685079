"""A new rule needs only its state, its slots and its formula."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from optaxx._rules import moments
from optaxx._rules.elementwise import elementwise
from optaxx._state import base, traits
from tests import helpers as h


@base.state
class LionState(NamedTuple):
    count: jax.Array
    mu: object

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
