"""Rows that go to new ids, beside a run in which they were never looked up."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

SHAPE, RESET = (512, 8), np.array([3, 400])
VALUES = np.linspace(-1, 1, 16, dtype="float32").reshape(2, 8).round(1)
LAZY = ox.lazy(ox.adamw(0.1, weight_decay=0.1))


def in_groups(table=False):
    return ox.lazy(optax.lion(0.1)) if table else ox.adam(0.1)


CHAINS = {
    "row-wise": ox.adagrad(0.1, row_wise=True),
    "lazy": ox.skip_nonfinite(LAZY),
    "stock": ox.lazy(optax.chain(optax.scale_by_rss(0.5), optax.yogi(0.1))),
    "a copy of the weights": ox.lazy(optax.contrib.schedule_free_adamw(0.1)),
    "int8": ox.lazy(ox.adam(0.1, state_dtype=jnp.int8)),
    "compact": ox.lazy(ox.compact_state(optax.adagrad(0.1))),
    "int8 sums": ox.adagrad(0.1, state_dtype=jnp.int8),
    "deferred adam": ox.deferred_adam(0.1, weight_decay=0.1),
    "deferred momentum": ox.deferred_momentum(0.1),
    "dense": ox.adam(0.1),
    "average": ox.average_weights(LAZY, 0.9),
    "groups": ox.param_groups(in_groups, [{"mask": "table", "table": True}]),
    "groups by size": ox.param_groups(
        in_groups, [{"mask": lambda p: jax.tree.map(lambda x: x.size > 999, p), "table": True}]
    ),
    "frozen": ox.train_only(LAZY, "bias"),
    "accumulate": ox.accumulate(ox.adam(0.1), 2),
    "lookahead": ox.lookahead(ox.adam(0.1), sync_period=2),
    "float16 master": ox.master_weights(LAZY),
    "float16 24 bits": ox.master_weights(ox.average_weights(LAZY, 0.5), bits=24),
}


def gradients(*ids):
    values = np.random.default_rng(0).normal(size=(3, len(ids), 8)).astype("float32")
    return [{"table": ox.IndexedSlices(ids, x, SHAPE), "bias": x[0]} for x in values]


def reset(tx, params, state, ids=RESET, values=VALUES):
    call = jax.jit(functools.partial(ox.reset_rows, tx))
    return call(params, state, {"table": ids}, {"table": values})


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.slow
def test_a_row_goes_on_as_one_that_was_never_looked_up(name):
    tx, dtype = CHAINS[name], "float16" if "float16" in name else "float32"
    start = h.tree(0, dtype, {"table": SHAPE, "bias": (8,)})
    step = jax.jit(h.stepper(tx))

    def run(params, state, grads):
        return functools.reduce(lambda x, g: step(*x, g), grads, (params, state))

    def with_values(params):
        return params | {"table": params["table"].at[RESET].set(VALUES.astype(dtype))}

    got = reset(tx, *run(start, tx.init(start), gradients(7, 3, 400)))
    unused = with_values(start)
    unused, state = ox.catch_up(*run(unused, tx.init(unused), gradients(7, -1, -1)))
    got, want = (
        ox.catch_up(*run(*x, gradients(7, 3, 9))) for x in (got, (with_values(unused), state))
    )
    read = ox.averaged_weights if name in ("average", "float16 24 bits") else ox.get_master_weights
    h.assert_close((got[0], read(*got)), (want[0], read(*want)))


def test_other_rows_keep_their_bits_and_of_a_repeated_id_the_last_counts():
    start = h.tree(0, shapes={"table": SHAPE, "bias": (8,)})
    params, state = h.run(LAZY, start, gradients(0, 3, 511))
    values = np.arange(4.0)[:, None] + np.zeros(8)
    got = reset(LAZY, params, state, np.array([[3, -1], [512, 3]]), values.reshape(2, 2, 8))

    def by_hand(x, value):
        return x.at[3].set(value) if x.shape == SHAPE else x

    want = (
        jax.tree.map(functools.partial(by_hand, value=v), x) for x, v in ((params, 3), (state, 0))
    )
    chex.assert_trees_all_equal(got, tuple(want))
    chex.assert_trees_all_equal(reset(LAZY, params, state, [], []), (params, state))


def test_a_new_row_is_not_pruned():
    tx, params = ox.prune(ox.sgd(0.1), 90), h.tree(0, shapes={"table": SHAPE})
    params, state = reset(tx, params, before := tx.init(params), values=0.01)
    assert before.pruned["table"][RESET].any() and (params["table"][RESET] == 0.01).all()
    np.testing.assert_array_equal(
        state.pruned["table"], before.pruned["table"].at[RESET].set(False)
    )


def test_flax_boxes_are_kept():
    params = {"table": nn.Partitioned(jnp.ones(SHAPE), ("rows", None))}
    state = optax.tree.ones_like(LAZY.init(params))
    got = reset(LAZY, params, state)
    assert jax.tree.structure(got) == jax.tree.structure((params, state))
    assert optax.tree.get(got[1], "mu")["table"].value.sum() == 510 * 8


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    ["row-wise", "stock", "int8", "compact", "deferred adam", "float16 master", "float16 24 bits"],
)
def test_it_costs_the_rows_and_not_the_table(name):
    tx, dtype = CHAINS[name], "float16" if "float16" in name else "float32"
    params = {"table": jax.ShapeDtypeStruct((10**6, 8), dtype)}
    args = params, jax.eval_shape(tx.init, params), {"table": RESET}, {"table": VALUES}
    assert h.temporaries(h.compiled(functools.partial(ox.reset_rows, tx), *args)) < 10**5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": {"tabel": RESET}}, "names 'tabel', but the tables are 'table'"),
        ({"indices": RESET}, "indices must map tables' paths"),
        ({"indices": {"table": [0.5, 1]}}, r"indices\['table'\] must be integers"),
        ({"values": {}}, "Only one of indices and values names 'table'"),
        ({"values": {"table": VALUES[0]}}, r"values\['table'\] must have shape \(2, 8\)"),
        ({"tx": ox.adagrad(0.1)}, "not the state of tx"),
        ({"params": {"table": jnp.ones((600, 8))}}, r"mu.table' has shape \(512, 8\).*\(600, 8\)"),
    ],
)
def test_bad_input(change, message):
    params = {"table": jnp.ones(SHAPE)}
    good = {"tx": LAZY, "params": params, "opt_state": LAZY.init(params)}
    good |= {"indices": {"table": RESET}, "values": {"table": VALUES}}
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: ox.reset_rows(**good | change))


def test_state_that_mixes_rows_is_refused():
    tx = optax.GradientTransformation(lambda p: p["table"] @ p["table"].T, None)
    params = {"table": jnp.ones(SHAPE)}
    with pytest.raises(ValueError, match="mixes rows"):
        reset(tx, params, tx.init(params))
