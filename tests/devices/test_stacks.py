"""A stack of tables that is split over a mesh, by table or by row."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import optaxx as ox
from tests import helpers as h

SHAPE = TABLES, ROWS, WIDTH = 8, 4096, 8
IDS = np.random.default_rng(0).zipf(1.3, (3, TABLES, 16)).astype(np.int32) * 997 % ROWS
EACH = np.arange(TABLES, dtype=np.int32)[:, None]
CHAINS = {
    "adagrad": ox.adagrad(0.1, row_wise=True, stacked=True),
    "clipped": ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(1.0), ox.lazy(ox.adam(0.1)))),
    "deferred": ox.deferred_adam(0.1, weight_decay=0.1, stacked=True),
    "averaged": ox.average_weights(ox.lazy(optax.adam(0.1)), 0.9, stacked=True),
}


def two_indices(stack, ids):
    is_explicit = any(jax.typeof(stack).sharding.spec)
    return stack.at[EACH, ids].get(out_sharding=P() if is_explicit else None)


def scanned(stack, ids):
    return jax.lax.map(lambda x: ox.embedding_bag(x[0], x[1][:, None]), (stack, ids))


LAYOUTS = {
    "by table": (P("data"), P("data"), jax.vmap(lambda table, ids: table[ids])),
    "by table and column": (P("data", None, "model"), P(), two_indices),
    "by row": (P(None, ("data", "model")), P(), two_indices),
    "by row, in a scan": (P(None, "data"), P(None, "data"), scanned),
    "by table and row": (P("model", "data"), P(), two_indices),
}


def train(tx, look_up, stack, all_ids):
    grad = ox.sparse_value_and_grad(lambda w, ids: jnp.sin(look_up(w["stack"], ids)).sum(), True)

    def step(params, state, ids):
        params, state = ox.catch_up(params, state, grad(params, ids)[1])
        params, state = h.stepper(tx)(params, state, grad(params, ids)[1])
        return ox.reset_rows(tx, params, state, {"stack": ([1, 5], [7, 997], ...)}, {"stack": 0.5})

    params = {"stack": stack}
    state = tx.init(params)
    step = jax.jit(step, donate_argnums=(0, 1))
    program = step.lower(params, state, all_ids[0]).compile()
    for ids in all_ids:
        params, state = jax.block_until_ready(step(params, state, ids))
    return (params, state), program


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_gives_the_result_of_one_device_and_no_table_travels(layout, name, mesh):
    spec, ids_spec, look_up = LAYOUTS[layout]
    stack = np.random.default_rng(1).normal(size=SHAPE).astype(np.float32)
    expected, _ = train(CHAINS[name], look_up, jnp.array(stack), IDS)
    with jax.set_mesh(mesh):
        all_ids = [jax.device_put(ids, ids_spec) for ids in IDS]
        end, program = train(CHAINS[name], look_up, jax.device_put(stack, spec), all_ids)

    h.assert_close(end, expected, 1e-4, 1e-5)
    assert end[0]["stack"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    sent = re.findall(r"= (.*?) (?:all-[\w-]+|reduce-scatter|collective-\w+)\(", program.as_text())
    for shape in re.findall(r"\[([\d,]+)\]", " ".join(sent)):
        assert math.prod(map(int, shape.split(","))) < ROWS * WIDTH / 4


def test_each_device_may_look_up_its_own_tables_in_shard_map(mesh):
    def loss(stack, ids):
        return jnp.sin(jax.vmap(lambda table, ids: table[ids])(stack, ids)).sum()

    def mapped(stack, ids):
        specs = P("data", None, "model"), P("data")
        total = jax.shard_map(
            lambda *x: jax.lax.psum(loss(*x), ("data", "model")), in_specs=specs, out_specs=P()
        )
        return total(stack, ids)

    stack = h.tree(shapes={"stack": SHAPE})["stack"]
    with jax.set_mesh(mesh):
        args = jax.device_put((stack, IDS[0]), (P("data", None, "model"), P("data")))
        grad = jax.jit(ox.sparse_value_and_grad(mapped, True))(*args)[1]
        assert grad.axis == (0, 1)
        dense = h.densify(grad)
    h.assert_close(dense, jax.grad(loss)(stack, IDS[0]), atol=1e-5)
