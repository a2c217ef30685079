"""Sparse gradients inside and around `shard_map` and `pmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.jaxprs
ROWS = 40
IDS = np.random.default_rng(0).integers(0, ROWS, (3, 16, 2)).astype(np.int32)
CLIP = ox.clip_by_global_norm(0.5)
CHAINS = {
    "lazy": ox.skip_nonfinite(optax.chain(CLIP, ox.lazy(ox.adam(0.1)))),
    "deferred": optax.chain(CLIP, ox.deferred_momentum(0.1, l2_decay=0.1)),
    "adagrad": ox.adagrad(0.1, row_wise=True),
}


def weights():
    return h.tree(0, shapes={"table": (ROWS, 4), "scale": ()})


def auto_mesh():
    return jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)


def own_rows(table, ids):
    """Each device looks up the ids that fall in its share of the rows."""
    ids = ids - jax.lax.axis_index("model") * len(table)
    return jax.lax.psum(ox.embedding_bag(table, jnp.where(ids < len(table), ids, -1)), "model")


def gathered(table, ids):
    return jax.lax.all_gather(table, "data", tiled=True)[ids].sum(1)


LOOKUPS = {
    "replicated": (P(), lambda table, ids: table[ids].sum(1), P("data")),
    "bags": (P(), ox.embedding_bag, P("data")),
    "by row": (P("model"), own_rows, P("data")),
    "by column": (P(None, "model"), ox.embedding_bag, P("data", "model")),
    "gathered": (P("data"), gathered, P("data")),
}


def sparse_grad(loss):
    return lambda table, ids: ox.sparse_value_and_grad(loss, True)(table, ids)[1]


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", LOOKUPS)
def test_inside_shard_map_the_gradient_is_jaxs(name, check_vma):
    spec, look_up, _ = LOOKUPS[name]

    def both(table, ids):
        loss = lambda table, ids: jnp.sin(look_up(table, ids)).sum()  # noqa: E731
        return sparse_grad(loss)(table, ids).to_dense(), jax.grad(loss)(table, ids)

    specs = {"in_specs": (spec, P("data")), "out_specs": (spec, spec)}
    mapped = jax.shard_map(both, mesh=auto_mesh(), check_vma=check_vma, **specs)
    got, expected = jax.jit(mapped)(weights()["table"], IDS[0])
    assert np.any(expected)
    h.assert_close(got, expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", LOOKUPS)
def test_around_shard_map_the_gradient_is_one_devices(name, check_vma, mesh):
    spec, look_up, out = LOOKUPS[name]
    mapped = jax.shard_map(look_up, in_specs=(spec, P("data")), out_specs=out, check_vma=check_vma)
    table = weights()["table"]
    expected = jax.grad(lambda table: jnp.sin(table[IDS[0]].sum(1)).sum())(table)
    with jax.set_mesh(mesh):
        grad = jax.jit(sparse_grad(lambda *args: jnp.sin(mapped(*args)).sum()))
        got = grad(jax.device_put(table, spec), jax.device_put(IDS[0], P("data")))
        assert got.indices.size <= 2 * 4 * IDS[0].size
        h.assert_close(jax.jit(ox.IndexedSlices.to_dense)(got), expected)


def test_a_table_that_is_used_whole_in_shard_map_is_refused():
    mapped = jax.shard_map(
        lambda t, i: t[i] @ t.T, mesh=auto_mesh(), in_specs=(P(), P("data")), out_specs=P("data")
    )
    with pytest.raises(ValueError, match="cannot be sparse: it is part of a matrix product"):
        jax.jit(sparse_grad(lambda *args: mapped(*args).sum()))(weights()["table"], IDS[0])


def train(tx, params, all_ids, look_up=ox.embedding_bag, mean=lambda x: x, average=lambda x: x):
    def step(carry, ids):
        def loss(p):
            return mean(jnp.sin(p["scale"] * look_up(p["table"], ids)).mean())

        params, state = ox.catch_up(*carry, None if look_up is own_rows else {"table": ids})
        grads = average(ox.sparse_value_and_grad(loss, "table")(params)[1])
        return h.stepper(tx)(params, state, grads), None

    params, state = jax.lax.scan(step, (params, tx.init(params)), all_ids)[0]
    return ox.catch_up(params, state)[0], ox.metrics(state).get("grad_norm", 0)


@pytest.mark.parametrize("lookup", ["bags", "by row", "by column"])
@pytest.mark.parametrize("name", CHAINS)
def test_training_inside_shard_map(name, lookup):
    (spec, look_up, out), tx = LOOKUPS[lookup], CHAINS[name]
    mean = functools.partial(jax.lax.pmean, axis_name=tuple(out))
    specs = {"table": spec, "scale": P()}
    mapped = jax.shard_map(
        functools.partial(train, tx, look_up=look_up, mean=mean),
        mesh=auto_mesh(),
        in_specs=(specs, P(None, "data")),
        out_specs=(specs, P()),
    )
    h.assert_close(jax.jit(mapped)(weights(), IDS), train(tx, weights(), IDS), 1e-4, 1e-5)


@pytest.mark.parametrize("how", ["pmap", "unchecked"])
@pytest.mark.parametrize("name", CHAINS)
def test_averaging_and_then_updating(name, how):
    def run(tx):
        average = functools.partial(ox.pmean, axis_name="data")
        step = functools.partial(train, tx, weights(), average=average)
        if how == "pmap":
            out = jax.pmap(step, "data", in_axes=1)(IDS.reshape(3, 8, 2, 2))
            return jax.tree.map(lambda x: np.asarray(x)[-1], out)
        specs = {"in_specs": P(None, "data"), "out_specs": P()}
        return jax.jit(jax.shard_map(step, mesh=auto_mesh(), check_vma=False, **specs))(IDS)

    tx = CHAINS[name]
    h.assert_close(run(ox.replicated(tx)), train(tx, weights(), IDS), 1e-4, 1e-5)
    with pytest.raises(ValueError, match=r"optaxx\.replicated"):
        run(tx)


def test_a_float16_mean_does_not_overflow():
    mean = jax.pmap(functools.partial(ox.pmean, axis_name="data"), "data")
    got = mean({"big": jnp.full(8, 60000, jnp.float16), "ids": jnp.arange(8)})
    h.assert_close(got, {"big": np.full(8, 60000), "ids": np.arange(8)})
