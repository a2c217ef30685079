"""Whose each array of a state is, which of its axes are which, and what it holds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._state.description import describe
from optaxx._state.optax_traits import _FIELDS
from optaxx._trees.leaves import Leaves
from tests import helpers as h
from tests.table import TABLE

pytestmark = pytest.mark.jaxprs


def described(tx, params):
    """Returns the weight and the axes of each array that has a weight or is in doubt, by name."""
    weights = Leaves(params)
    found = {}
    for part in describe(jax.eval_shape(tx.init, params), tx.init, weights):
        if part.weight is not None:
            found[part.name] = weights.names[part.weight], part.axes
        elif part.axes is None:
            found[part.name] = None
    return found


def keeping(init):
    return optax.GradientTransformation(init, lambda g, state, params=None: (g, state))


def ones(**shapes):
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", sorted(TABLE.keys() - {"compact_state"}))
def test_a_state_of_ours_is_described_without_a_probe(name):
    entry = TABLE[name]
    params = h.tree(0, entry.dtype)
    state = jax.eval_shape(entry.make(entry.rate).init, params)
    weights = Leaves(params)
    for part in describe(state, pytest.fail, weights):
        if part.weight is not None:
            assert part.name.endswith(weights.names[part.weight])
            assert part.axes == tuple(range(len(part.shape)))
        else:
            assert not any(name in part.name for name in params)


def test_any_other_state_is_probed_once():
    calls = []
    tx = optax.chain(optax.adam(0.1), optax.adafactor(0.1), optax.trace(0.9))

    def init(params):
        calls.append(params)
        return tx.init(params)

    describe(tx.init(h.tree()), init, Leaves(h.tree()))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("shape", "v_row", "v_col"),
    [
        ((128, 128), (0,), (1,)),
        ((200, 130), (1,), (0,)),
        ((129, 128), (1,), (0,)),
        ((128, 128, 128), (0, 1), (0, 2)),
    ],
)
def test_adafactors_factors_run_along_the_axes_that_they_do_not_average(shape, v_row, v_col):
    found = described(optax.scale_by_factored_rms(), ones(w=shape))
    assert (found["v_row.w"], found["v_col.w"]) == (("w", v_row), ("w", v_col))


def test_a_history_as_long_as_a_weight_is_not_taken_for_its_rows():
    found = described(optax.scale_by_lbfgs(memory_size=6), ones(w=(6, 6)))
    assert found["diff_params_memory.w"] == ("w", (None, 0, 1))
    assert "weights_memory" not in found


def test_a_factor_of_a_square_weight_runs_along_one_of_its_axes_twice():
    tx = keeping(lambda params: {"left": jax.tree.map(lambda w: jnp.eye(len(w)), params)})
    assert described(tx, ones(w=(4, 4))) == {"left.w": ("w", (0, 0))}


def test_a_state_with_no_paths_is_told_apart_even_for_weights_of_one_shape():
    tx = keeping(lambda params: [jnp.zeros_like(w).T for w in jax.tree.leaves(params)[::-1]])
    assert described(tx, ones(a=(4, 4), b=(4, 4))) == {"0": ("b", (1, 0)), "1": ("a", (1, 0))}


def test_a_weight_may_have_the_path_of_anothers_state():
    params = {"a": jnp.ones(()), "m": {"a": jnp.ones(())}}
    tx = keeping(lambda params: {"m": params})
    assert described(tx, params) == {"m.a": ("a", ()), "m.m.a": ("m.a", ())}


def test_state_that_joins_several_weights_is_in_doubt():
    assert described(optax.flatten(optax.trace(0.9)), ones(a=(4, 2), b=3)) == {"trace": None}


@pytest.mark.parametrize("rule", [ox.adam, optax.adam])
def test_a_table_with_a_rate_for_each_row_can_be_reset(rule):
    tx = ox.param_groups(rule, [{"mask": "t", "lr_scale": [1.0] * 16}], learning_rate=1.0)
    params = ones(t=(16, 8))
    _, state = tx.update(params, tx.init(params), params)
    _, state = ox.reset_rows(tx, params, state, {"t": [1]}, {"t": 0.0})
    mu = optax.tree.get(state.inner_states["group0"], "mu")["t"]
    assert np.flatnonzero(~mu.any(1)).tolist() == [1]


def test_resetting_a_row_of_a_square_table_under_adafactor_leaves_its_column_alone():
    tx = optax.adafactor(0.1)
    params = {"t": jnp.ones((128, 128)).at[5].set(9.0)}
    _, old = tx.update(params, tx.init(params), params)
    _, new = ox.reset_rows(tx, params, old, {"t": [5]}, {"t": 0.0})
    np.testing.assert_array_equal(new[0].v_row["t"], old[0].v_row["t"].at[5].set(0))
    np.testing.assert_array_equal(new[0].v_col["t"], old[0].v_col["t"])


def test_reset_rows_refuses_state_that_runs_along_the_rows_twice():
    tx = keeping(lambda params: jax.tree.map(lambda w: jnp.eye(len(w)), params))
    params = ones(t=(4, 4))
    with pytest.raises(ValueError, match="'t' mixes rows"):
        ox.reset_rows(tx, params, tx.init(params), {"t": [1]}, {"t": 0.0})


def test_the_program_of_reset_rows_grows_in_proportion_to_the_tables():
    tx = ox.lazy(ox.compact_state(optax.adam(0.1)))

    def equations(count):
        params = {f"t{i}": jax.ShapeDtypeStruct((1000, 8), "float32") for i in range(count)}
        ids = dict.fromkeys(params, jnp.arange(4))
        values = dict.fromkeys(params, 0.0)
        reset = jax.make_jaxpr(lambda params, state: ox.reset_rows(tx, params, state, ids, values))
        return len(reset(params, jax.eval_shape(tx.init, params)).eqns)

    assert equations(10) < 5.5 * equations(2)


def test_under_lazy_a_dense_leaf_may_have_a_tables_name_in_its_path():
    params = {"item": jnp.ones((512, 8)), "tower": {"item": {"kernel": jnp.ones((64, 64))}}}
    grads = params | {"item": ox.IndexedSlices([1, 2, 3], jnp.ones((3, 8)), (512, 8))}
    tx = ox.compact_state(optax.adam(0.1))
    h.assert_close(h.run(ox.lazy(tx), params, [grads])[0], h.run(tx, params, h.densify([grads]))[0])


class OddState(NamedTuple):
    nu: object
    first: object


def odd_rule(invert):
    """Adam with no `eps`, whose mean is called `nu`, and whose second moment is called `first`."""

    def update(grads, state, params=None):
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.nu, grads)
        square = jax.tree.map(lambda v, g: 0.9 * v + 0.1 * g**2, state.first, grads)
        return jax.tree.map(lambda m, v: m * invert(v), mean, square), OddState(mean, square)

    def init(params):
        return OddState(optax.tree.zeros_like(params), optax.tree.zeros_like(params))

    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize("invert", [lambda v: 1 / jnp.sqrt(v), jax.lax.rsqrt, lambda v: v**-0.5])
def test_a_rule_with_no_eps_is_noticed_whatever_its_moments_are_called(invert):
    tx = ox.lazy(optax.chain(odd_rule(invert), optax.clip_by_global_norm(0.1)))
    table = jnp.zeros((8, 4))
    grads = ox.IndexedSlices([2, 2, -1], jnp.ones((3, 4)), table.shape)
    with pytest.raises(ValueError, match="eps above 0"):
        h.run(tx, table, [grads])


def test_every_field_of_optaxs_that_we_describe_exists():
    fields = {}
    for kind in tuple.__subclasses__():
        if kind.__module__.startswith("optax."):
            fields[kind.__name__] = set(kind._fields)
    for name, described_fields in _FIELDS.items():
        assert described_fields.keys() <= fields[name]
