"""Jagged bags and evictions on a mesh, against the same steps on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import optaxx as ox
from tests import helpers as h

BOTH, RNG = ("data", "model"), np.random.default_rng(0)
TABLE = RNG.normal(size=(1024, 8)).astype("float32")
IDS, WEIGHTS = RNG.integers(-5, 1024, 256), RNG.random(256, "float32")
LENGTHS = np.array([0, 90, 1, 3, 0, 0, 40, 7, 2, 2, 30, 5, 9, 1, 16, 0])
TX = ox.deferred_adam(0.1, weight_decay=0.1)


def placed(mesh, spec, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, spec))


def loss(params, ids, lengths):
    pooled = ox.embedding_bag(params[0], ids, params[1], mode="mean", lengths=lengths)
    return jnp.sin(pooled).sum(), pooled


@pytest.mark.parametrize(
    ("table", "ids", "lengths"),
    [
        (P(), P("data"), P("data")),
        (P(BOTH), P(BOTH), P(BOTH)),
        (P("model"), P(), P("data")),
        (P("data"), P("data"), P()),
        (P("data", "model"), P(BOTH), P(BOTH)),
        (P(None, "model"), P(BOTH), P(BOTH)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_jagged_bags_and_their_gradients(table, ids, lengths, mesh):
    dense = jax.jit(jax.value_and_grad(loss, has_aux=True))
    expected = dense([TABLE, WEIGHTS], IDS, LENGTHS)
    with jax.set_mesh(mesh):
        params = [*placed(mesh, table, TABLE), *placed(mesh, ids, WEIGHTS)]
        batch = *placed(mesh, ids, IDS), *placed(mesh, lengths, LENGTHS)
        got = jax.jit(ox.sparse_value_and_grad(loss, [True, False], has_aux=True))(params, *batch)
        h.assert_close((h.densify(got), dense(params, *batch)), (expected, expected), atol=1e-5)
    if mesh.explicit_axes:
        assert got[0][1].sharding.spec[0] == (*lengths, None)[0]


def test_inside_shard_map_each_device_has_its_own_bags():
    mesh, ids, lengths = jax.make_mesh((8,), ("data",)), IDS.reshape(8, -1), LENGTHS % 16

    def pool(ids, lengths):
        return ox.embedding_bag(TABLE, ids, lengths=lengths)

    expected = jax.jit(jax.vmap(pool))(ids, lengths.reshape(8, 2)).reshape(16, 8)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.shard_map(pool, out_specs=P("data")))(
            *placed(mesh, P("data"), IDS, lengths)
        )
    h.assert_close(got, expected)


def evict(tx, table, ids, values):
    grad = ox.IndexedSlices(IDS, TABLE[:256], TABLE.shape)
    table, state = h.run(tx, table, [grad])
    reset = jax.jit(functools.partial(ox.reset_rows, tx), donate_argnums=(0, 1))
    shardings = jax.tree.map(lambda x: x.sharding, (table, state))
    program = reset.lower(table, state, {"": ids}, {"": values}).compile()
    return program(table, state, {"": ids}, {"": values}), shardings, program


@pytest.mark.parametrize(
    ("table", "make"),
    [
        (P(BOTH), lambda _: TX),
        (P("data", "model"), lambda _: ox.adagrad(0.1, row_wise=True)),
        (P("model"), lambda _: ox.average_weights(ox.lazy(ox.adam(state_dtype=jnp.int8)), 0.9)),
        (
            P(),
            lambda mesh: (
                ox.shard_state(ox.lazy(ox.adam()), mesh, "data") if mesh else ox.lazy(ox.adam())
            ),
        ),
    ],
    ids=["deferred", "row-wise", "int8", "shard_state"],
)
@pytest.mark.slow
def test_reset_rows_of_a_split_table(table, make, mesh):
    rows = IDS[:16], TABLE[:16]
    expected = evict(make(None), jnp.array(TABLE), *rows)[0]
    with jax.set_mesh(mesh):
        args = *placed(mesh, table, TABLE), *placed(mesh, P("data"), *rows)
        got, shardings, program = evict(make(mesh), *args)
    h.assert_close(got, expected, 1e-4, 1e-5)
    assert jax.tree.all(
        jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), got, shardings)
    )
    assert h.temporaries(program) < TABLE.nbytes / 2


def test_inside_shard_map_every_copy_of_a_table_resets_every_devices_rows():
    mesh, tx, ids = jax.make_mesh((8,), ("data",)), ox.adagrad(0.1), np.arange(8) * 3

    def reset(table, ids):
        return ox.reset_rows(tx, table, tx.init(table), {"": ids}, {"": 0.0})[0]

    with jax.set_mesh(mesh):
        args = *placed(mesh, P(), TABLE), *placed(mesh, P("data"), ids)
        got = np.asarray(jax.jit(jax.shard_map(reset, out_specs=P()))(*args))
    np.testing.assert_array_equal(np.flatnonzero(~got.any(1)), ids)
