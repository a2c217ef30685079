"""What a rule inside `lazy` may compute across the rows of a block."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from optaxx._sparse.lazy.across_rows import _PRIMES
from tests import helpers as h

pytestmark = pytest.mark.jaxprs
TABLE = jnp.zeros((8, 2))
GRADIENT = ox.IndexedSlices([1, 5, 1], [[1.0, 2.0], [10.0, 20.0], [3.0, 4.0]], TABLE.shape)


def rule(fn):
    return optax.stateless_with_tree_map(lambda g, _: fn(g))


BY_POSITION = {
    "roll": lambda g: jnp.roll(g, 1, axis=0),
    "flat roll": lambda g: jnp.roll(g, 1),
    "first row": lambda g: g - g[:1],
    "differences": lambda g: jnp.diff(g, axis=0, prepend=0.0),
    "shift": lambda g: jax.lax.pad(g, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "flip": lambda g: g[::-1],
    "running sum": lambda g: g.cumsum(0),
    "lookup": lambda g: g[jnp.argsort(g[:, 0])],
    "window": lambda g: jax.lax.reduce_window(g, 0.0, jax.lax.add, (3, 1), (1, 1), "SAME"),
    "smoothing": jax.vmap(lambda x: jnp.convolve(x, jnp.ones(3), "same"), 1, 1),
}
BY_COUNT = {
    "mean": lambda g: g - g.mean(),
    "root of the size": lambda g: g / g.size**0.5,
    "reciprocal": lambda g: g * (1 / len(g)),
}
HARMLESS = {
    "roll of columns": lambda g: jnp.roll(g, 1, axis=1),
    "first column": lambda g: g * g[:, :1],
    "sorted columns": lambda g: jnp.take_along_axis(g, jnp.argsort(-g, axis=1), axis=1),
    "mean of a row": lambda g: g - g.mean(1, keepdims=True),
    "norm": lambda g: g / jnp.linalg.norm(g.ravel()),
    "the probe's own number": lambda g: g / jnp.linalg.norm(g) * _PRIMES[0],
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_a_rule_that_goes_by_a_rows_position_is_refused(name):
    with pytest.raises(ValueError, match="mixes a table's rows"):
        h.run(ox.lazy(rule(BY_POSITION[name])), TABLE, [GRADIENT])


@pytest.mark.parametrize("name", BY_COUNT)
def test_a_rule_that_goes_by_the_number_of_rows_is_refused(name):
    with pytest.raises(ValueError, match="takes a mean over a table's rows"):
        h.run(ox.lazy(rule(BY_COUNT[name])), TABLE, [GRADIENT])


@pytest.mark.parametrize("name", HARMLESS)
def test_a_rule_that_ignores_idle_rows_gives_the_dense_result(name):
    actual, _ = h.run(ox.lazy(rule(HARMLESS[name])), TABLE, [GRADIENT])
    h.assert_close(actual, HARMLESS[name](GRADIENT.to_dense()))


@pytest.mark.parametrize("steps", _PRIMES[:2])
def test_a_schedule_may_be_as_long_as_a_probe(steps):
    tx = ox.lazy(optax.adam(optax.cosine_decay_schedule(1.0, steps)))
    h.assert_close(h.run(tx, TABLE, [GRADIENT])[0][5], -jnp.ones(2), rtol=1e-4)


def test_a_dense_leaf_may_be_as_long_as_a_probe():
    tx = ox.lazy(optax.masked(rule(jnp.cumsum), {"table": False, "vector": True}))
    params = {"table": TABLE, "vector": jnp.zeros(_PRIMES[0])}
    grads = {"table": GRADIENT, "vector": jnp.ones(_PRIMES[0])}
    assert h.run(tx, params, [grads])[0]["vector"][-1] == _PRIMES[0]
