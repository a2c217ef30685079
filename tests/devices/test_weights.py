"""Sharded weights and state."""

import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE, with_small_int8

SPECS = {"bias": P(), "kernel": P("data", "model"), "table": P("data", None)}
STACK = ox.dynamic_loss_scale(
    ox.master_weights(ox.lookahead(ox.lamb(0.1), sync_period=2)), init_scale=1
)


def place(tree, mesh, specs=SPECS):
    def put(name, x):
        return jax.device_put(x, NamedSharding(mesh, P("data") if h.is_sparse(x) else specs[name]))

    return {name: put(name, x) for name, x in tree.items()}


def sparse_gradients(n):
    """With twelve ids, so that they can be split over the data axis as a batch's are."""
    return [{**g, "table": g["table"] + g["table"]} for g in h.sparse_gradients(n)]


def assert_same_shardings(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.shape, a.sharding, b.sharding)


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.slow
def test_gives_the_single_device_result_and_follows_the_weights(name, mesh):
    tx, grads = TABLE[name].make(0.1), sparse_gradients(3)
    whole = h.tree(0, TABLE[name].dtype)
    expected, _ = ox.catch_up(*h.run(tx, whole, grads))
    with jax.set_mesh(mesh):
        params = place(whole, mesh)
        start = tx.init(params)
        end, state = h.run(tx, params, [place(g, mesh) for g in grads], start)
        h.assert_close(jax.jit(ox.catch_up)(end, state)[0], expected)
        states = [start, state]
        planned = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)
        states.append(planned)
        if mesh.explicit_axes:
            dense = place(h.tree(1), mesh)
            after = jax.jit(tx.update)(dense, start, params)[1]
            assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, start)
            states.append(tx.update(dense, start, params)[1])
    assert_same_shardings(end, params)
    specs = {x.shape: SPECS[name] for name, x in params.items()}
    specs |= {shape[:1]: P(*spec[:1]) for shape, spec in specs.items()}  # One number a row.
    for x in jax.tree.leaves(states):
        expected = NamedSharding(mesh, specs.get(x.shape, P()))
        assert x.sharding.is_equivalent_to(expected, x.ndim), (x.shape, x.sharding)


@pytest.mark.parametrize(
    "specs",
    [dict.fromkeys(SPECS, P()), {"bias": P(), "kernel": P(None, "model"), "table": P("model")}],
)
@pytest.mark.parametrize("jit_init", [False, True])
def test_shard_state(mesh, specs, jit_init):
    def with_odd(tree):
        return {**tree, "odd": jnp.ones((7, 3), jnp.float16)}

    whole, grads = with_odd(h.tree(0, jnp.float16)), list(map(with_odd, h.gradients(3)))
    _, expected = h.run(STACK, whole, grads)
    tx, specs = ox.shard_state(STACK, mesh, "data"), {**specs, "odd": P()}
    with jax.set_mesh(mesh):
        params = place(whole, mesh, specs)
        start = (jax.jit(tx.init) if jit_init else tx.init)(params)
        end, state = h.run(tx, params, [place(g, mesh, specs) for g in grads], start)
        planned = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)
        assert_same_shardings(planned, tx.init(params))
    h.assert_close(state, expected)
    assert_same_shardings(end, params)
    if mesh.explicit_axes or not jit_init:
        assert_same_shardings(state, start)
    for field in ("mu", "nu", "master", "slow"):
        for tree in (optax.tree.get(s, field) for s in (start, state)):
            assert all(4 * tree[k].addressable_shards[0].data.size <= tree[k].size for k in SPECS)


@pytest.mark.parametrize(
    "wrap", [lambda tx: ox.master_weights(tx, bits=24), ox.stochastic_rounding]
)
def test_compact_state_is_split_and_rounds_as_on_one_device(mesh, wrap):
    inner = ox.skip_nonfinite(wrap(ox.lazy(with_small_int8(ox.adam(0.01, state_dtype="int8")))))
    whole, grads = h.tree(0, jnp.bfloat16), sparse_gradients(3)
    expected = h.run(inner, whole, grads)
    tx, specs = ox.shard_state(inner, mesh, "data"), {**SPECS, "kernel": P(None, "model")}
    with jax.set_mesh(mesh):
        params = place(whole, mesh, specs)
        start = ox.set_master_weights(params, tx.init(params), jax.device_get(whole))
        assert_same_shardings(start, (params, tx.init(params)))
        end = h.run(tx, params, [place(g, mesh, specs) for g in grads], start[1])
    h.assert_close(end, expected)
    assert_same_shardings(end[0], params)
    for x in jax.tree.leaves(end[1]):
        assert x.size < 8 or 4 * x.addressable_shards[0].data.size <= x.size


def test_weights_of_one_shape_keep_their_own_sharding(mesh):
    specs = {"q": P(None, "model"), "o": P("model", None)}
    with jax.set_mesh(mesh):
        params = place(dict.fromkeys(specs, jnp.ones((8, 8))), mesh, specs)
        state = ox.shard_state(ox.deferred_momentum(0.1), mesh, "data").init(params)
    expected = {"q": P("data", "model"), "o": P(("model", "data"), None)}
    for name, spec in expected.items():
        assert state.trace[name].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
        assert state.since[name].sharding.is_equivalent_to(NamedSharding(mesh, P(spec[0])), 1)


def test_shard_state_with_a_lazy_table_and_a_checkpoint(mesh):
    inner, grads = ox.lazy(ox.master_weights(ox.adam(0.1))), sparse_gradients(2)
    whole, specs = h.tree(0, jnp.bfloat16), dict.fromkeys(SPECS, P())
    _, expected = h.run(inner, whole, grads)
    tx = ox.shard_state(inner, mesh, "data")
    with jax.set_mesh(mesh):
        params = place(whole, mesh, specs)
        end, state = h.run(tx, params, [place(g, mesh, specs) for g in grads])
        saved = ox.interop.export_state(expected, whole, "optaxx")
        restored = ox.interop.import_state(saved, tx.init(params), params, "optaxx")
    assert_same_shardings((end, restored), (params, state))
    h.assert_close(state, restored)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "tx", [ox.dynamic_loss_scale(ox.lazy(ox.adam())), ox.deferred_momentum(0.1)]
)
@pytest.mark.core
def test_a_row_sharded_table_is_never_gathered(mesh, tx):
    def step(params, state, ids):
        def loss(p):
            where = {"out_sharding": P("data")} if mesh.explicit_axes else {}
            return ox.scale_loss(jnp.sin(p["table"].at[ids].get(**where)).sum(), state)

        params, state = ox.catch_up(params, state, {"table": ids})
        return h.stepper(tx)(params, state, ox.sparse_value_and_grad(loss, "table")(params)[1])

    whole, ids = {"table": jnp.ones((40_000, 16))}, jnp.arange(64) * 599
    with jax.set_mesh(mesh):
        params = place(whole, mesh)
        args = params, tx.init(params), jax.device_put(ids, P("data"))
        compiled = h.compiled(step, *args)
        end, _ = compiled(*args)
    assert "f32[10000,16]" in compiled.as_text()
    assert not re.search(r"\[40000[,\]]", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000 * 16 * 4
    assert jnp.nonzero(jax.device_get(end["table"])[:, 0] != 1)[0].tolist() == ids.tolist()


def test_a_rows_scale_covers_all_its_columns_inside_shard_map():
    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    tx, g = with_small_int8(ox.scale_by_momentum(state_dtype="int8")), h.tree()["kernel"]
    specs = jax.tree.map(lambda x: P(*("data", "model")[: x.ndim]), tx.init(g))
    both = P("data", "model"), specs
    step = jax.shard_map(tx.update, mesh=mesh, in_specs=both, out_specs=both)
    h.assert_close(jax.jit(step)(g, tx.init(g))[1].trace.scales, abs(g).max(1))


def test_a_rows_mean_covers_all_its_columns_inside_shard_map():
    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    tx, (w, g) = ox.adagrad(0.1, row_wise=True), (h.tree(i)["kernel"] for i in range(2))
    state, both = tx.init(w), P("data", "model")
    specs = jax.tree.map(lambda x: P("data") if x.ndim else P(), state)
    step = jax.shard_map(
        h.stepper(tx), mesh=mesh, in_specs=(both, specs, both), out_specs=(both, specs)
    )
    h.assert_close(jax.jit(step)(w, state, g), h.run(tx, w, [g]))


def test_half_precision_norms_gather_nothing(mesh):
    tx = ox.dynamic_loss_scale(
        optax.chain(ox.clip_by_global_norm(1.0), ox.lamb(state_dtype="bfloat16"))
    )
    with jax.set_mesh(mesh):
        params = [jax.device_put(jnp.ones((512, 384), jnp.float16), P("data", "model"))] * 2
        compiled = jax.jit(h.stepper(tx)).lower(params, tx.init(params), params).compile()
    assert "all-reduce" in compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_norms_cover_all_shards_or_raise(check_vma):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    inner = optax.chain(ox.clip_by_global_norm(1.0), ox.clip_by_norm(0.5), ox.lamb(0.1))
    tx, grads = ox.skip_nonfinite(ox.prune(inner, 30)), h.gradients(3)
    grads[1]["kernel"] = grads[1]["kernel"].at[7, 3].set(jnp.inf)  # On one device only.

    def train(params, grads):
        state = tx.init(params)
        for g in grads:
            params, state = h.stepper(tx)(params, state, g)
        return params, ox.metrics(state)

    specs = {"in_specs": (SPECS, [SPECS] * 3), "out_specs": (SPECS, P())}
    sharded = jax.jit(jax.shard_map(train, mesh=mesh, check_vma=check_vma, **specs))
    if check_vma:
        h.assert_close(sharded(h.tree(), grads), jax.jit(train)(h.tree(), grads))
    else:
        with pytest.raises(ValueError, match="check_vma"):
            sharded(h.tree(), grads)


def test_shard_state_compiles_once_with_no_mesh_in_context(mesh):
    tx, params = ox.shard_state(STACK, mesh, "data"), place(h.tree(), mesh)
    chex.clear_trace_counter()
    step, state = jax.jit(chex.assert_max_traces(h.stepper(tx), n=1)), tx.init(params)
    for _ in range(2):
        params, state = step(params, state, params)
    assert ox.metrics(state)["step"] == 2


def test_shard_state_compiles_only_at_first_outside_jit(mesh):
    tx, params = ox.shard_state(ox.adam(), mesh, "data"), place(h.tree(), mesh)
    state = tx.update(params, tx.update(params, tx.init(params), params)[1], params)[1]
    with h.compilations() as seen:
        tx.update(params, state, params)
    assert not seen
