"""Tables that are split over a mesh, against the same step on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import optaxx as ox
from optaxx._backends import accelerators
from tests import helpers as h

ROWS, WIDTH, BATCH = 4096, 6, 512
ADAGRAD, LAZY = ox.adagrad(0.1, row_wise=True), ox.lazy(ox.adam(0.1, weight_decay=0.1))
CHAINS = {
    "adagrad": ADAGRAD,
    "lazy": LAZY,
    "clipped": ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(1.0), LAZY)),
    "clipped inside": ox.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))),
    "deferred": ox.deferred_momentum(0.01, l2_decay=0.1),
}
BOTH = ("data", "model")


def batches(bag=2):
    """Even, skewed, all on one owner, all one id, in order, and all padding."""
    rng, n = np.random.default_rng(0), BATCH * bag
    ids = [
        rng.integers(-18, ROWS, n),
        rng.zipf(1.2, n) % ROWS,
        rng.integers(ROWS - ROWS // 8, ROWS, n),
        np.full(n, 7),
        np.arange(n),
        np.full(n, -1),
    ]
    return [x.reshape(BATCH, bag).astype(np.int32) for x in ids]


def weights():
    return h.tree(0, shapes={"table": (ROWS, WIDTH), "scale": ()})


def train_step(tx):
    def step(params, state, ids):
        def loss(p):
            rows = ox.embedding_bag(p["table"], ids, (ids % 3 + 1) / 3, mode="mean")
            return jnp.sin(p["scale"] * rows).mean(0).sum()

        params, state = ox.catch_up(params, state, {"table": ids})
        return h.stepper(tx)(params, state, ox.sparse_value_and_grad(loss, "table")(params)[1])

    return jax.jit(step)


def train(tx, params, all_ids):
    step, state = train_step(tx), tx.init(params)
    for ids in all_ids:
        params, state = jax.block_until_ready(step(params, state, ids))
    return params, state


def place(mesh, table, ids):
    specs = {"table": table, "scale": P()}
    params = {k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in weights().items()}
    return params, jax.device_put(batches(), NamedSharding(mesh, ids))


def assert_equals_one_device(tx, mesh, table, ids):
    params, all_ids = place(mesh, table, ids)
    end = train(tx, params, all_ids)
    assert end[0]["table"].sharding.is_equivalent_to(params["table"].sharding, 2)
    with jax.set_mesh(None):
        h.assert_close(end, train(tx, weights(), batches()), 1e-4, 1e-5)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.slow
def test_no_skew_changes_the_result(name, mesh):
    with jax.set_mesh(mesh):
        assert_equals_one_device(CHAINS[name], mesh, P(BOTH), P(BOTH))


@pytest.mark.parametrize(
    ("table", "ids", "name"),
    [
        (P(), P("data"), "adagrad"),
        (P("model"), P("data"), "lazy"),
        (P("data"), P(BOTH), "clipped"),
        (P(BOTH), P(), "adagrad"),
        (P("data", "model"), P("data"), "adagrad"),
        (P("data", "model"), P(BOTH), "lazy"),
        (P(None, "model"), P("data"), "clipped"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_layout_of_table_and_ids_gives_the_result_of_one_device(table, ids, name, mesh):
    with jax.set_mesh(mesh):
        assert_equals_one_device(CHAINS[name], mesh, table, ids)


def test_no_mesh_need_be_in_context(mesh):
    assert_equals_one_device(CHAINS["clipped"], mesh, P("data"), P("data"))


def collectives(tx, mesh, table):
    """The floats that the compiled step's collectives give, but for scalars."""
    with jax.set_mesh(mesh):
        params, all_ids = place(mesh, table, P("data"))
        text = train_step(tx).lower(params, tx.init(params), all_ids[0]).compile().as_text()
    results = re.findall(r"= (.*?) (?:all-\w+|all-to-all|reduce-scatter|collective-\w+)\(", text)
    return sorted(re.findall(r"f32\[([\d,]+)\]", " ".join(results)))


@pytest.mark.parametrize("table", [P(BOTH), P("data"), P("data", "model")], ids=str)
def test_no_collective_carries_state(mesh, table):
    """Three more tables of state add nothing to what is sent."""
    one, four = (
        collectives(ox.lazy(tx), mesh, table)
        for tx in (optax.trace(0.9), optax.chain(optax.amsgrad(0.1), ox.scale_by_momentum(0.9)))
    )
    assert one
    assert four == one


def test_values_stay_split_by_column(mesh):
    sent = collectives(LAZY, mesh, P(None, "model"))
    assert any(shape.endswith(f",{WIDTH // 2}") for shape in sent)
    assert not any(shape.endswith(f",{WIDTH}") for shape in sent)


def test_with_explicit_axes_rows_travel_by_all_to_all_alone():
    mesh = jax.make_mesh((8,), ("chips",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        params, (ids, *_) = place(mesh, P("chips"), P("chips"))
        text = train_step(LAZY).lower(params, LAZY.init(params), ids).compile().as_text()
    assert "all-to-all" in text
    assert "all-gather" not in text
    assert not re.search(rf"f32\[[\d,]+,{WIDTH}\]\S* all-reduce", text)


def test_a_routed_bag_has_both_dense_gradients():
    mesh = jax.make_mesh((4, 2), BOTH, (AxisType.Explicit,) * 2)
    grad = jax.jit(jax.grad(lambda *x: jnp.sin(ox.embedding_bag(*x)).sum(), (0, 2)))
    args = weights()["table"], batches()[0], batches()[1] / ROWS
    with jax.set_mesh(mesh):
        got = grad(*jax.device_put(args, P("data")))
    h.assert_close(got, grad(*args))


def test_a_lookup_with_an_out_sharding_may_be_summed_as_it_is():
    def loss(table, ids):
        return table.at[ids].get(out_sharding=P("data")).sum()

    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        args = jax.device_put((jnp.ones((64, 4)), jnp.arange(8) * 2), P("data"))
        value, grad = jax.jit(ox.sparse_value_and_grad(loss, True))(*args)
        assert value == 32 and np.flatnonzero(h.densify(grad).any(1)).tolist() == [*range(0, 16, 2)]


def test_a_step_on_a_mesh_holds_no_native_kernel(mesh):
    def step(table, state, ids):
        grad = ox.sparse_value_and_grad(lambda t: ox.embedding_bag(t, ids).sum(), True)
        return h.stepper(ADAGRAD)(table, state, grad(table)[1])

    # No mesh is in context, so only the arguments show where the step will run.
    table = jax.device_put(jnp.ones((ROWS, WIDTH)), NamedSharding(mesh, P()))
    lowered = jax.jit(step).lower(table, ADAGRAD.init(table), jnp.ones((8, 2), int))
    assert "@optaxx_" not in lowered.as_text()


@pytest.mark.parametrize("spec", [jax.P(), jax.P("model"), jax.P(None, "model")], ids=str)
@pytest.mark.parametrize(
    "tx",
    [ox.sgd(0.1), ox.sparse_momentum(0.1), ox.lazy(ox.adam()), ox.adagrad(0.1, row_wise=True)],
    ids=["sgd", "momentum", "lazy", "adagrad"],
)
def test_on_gpus_no_scatter_sums_repeats_so_copies_cannot_drift_apart(tx, spec, mesh):
    def scatters_that_sum(platform):
        grad = ox.IndexedSlices(ids, rows, table.shape)
        traced = jax.jit(h.stepper(tx)).trace(table, tx.init(table), grad)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        scatters = re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.DOTALL)
        sums = [x for x in scatters if re.search(r"stablehlo.add .*f32", x)]
        return [x for x in sums if "unique_indices = true" not in x]

    with jax.set_mesh(mesh):
        table = jax.device_put(jnp.ones((512, 8)), spec)
        ids, rows = jax.device_put((jnp.arange(32) % 5, jnp.ones((32, 8))), jax.P("data"))
        assert scatters_that_sum("cpu")
        assert not scatters_that_sum("cuda")


@pytest.mark.parametrize("spec", [jax.P(), jax.P("model")], ids=str)
@pytest.mark.parametrize("count", [4, 36])
def test_the_sums_that_gpus_take_are_right(count, spec, mesh, monkeypatch):
    monkeypatch.setattr(accelerators, "alike_on_each", lambda ordered, _, *x: ordered(*x))
    rng = np.random.default_rng(0)
    ids, rows = rng.zipf(1.5, count) % 9 - 1, rng.normal(size=(count, 8)).astype(np.float32)
    expected = np.ones((16, 8))
    np.add.at(expected, ids[ids >= 0], rows[ids >= 0])
    with jax.set_mesh(mesh):
        table = jax.device_put(jnp.ones((16, 8)), spec)
        batch = jax.device_put((ids, rows), jax.P("data"))
        added = jax.jit(lambda table, batch: table + ox.IndexedSlices(*batch, table.shape))
        h.assert_close(added(table, batch), expected)
