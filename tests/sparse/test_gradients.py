import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxx as ox
from optaxx._foundations.paths import named
from tests import helpers as h
from tests import models

pytestmark = pytest.mark.core

LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=0),
    "take_columns": lambda t, i: jnp.take(t, i, axis=1, fill_value=0),
    "columns": lambda t, i: t[:, i],
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "wrap": lambda t, i: jnp.take(t, i, axis=1, mode="wrap"),
    "unwrapped": lambda t, i: t.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda j: t[j]))(i),
    "vmap_columns": lambda t, i: jax.vmap(lambda j: t[:, j])(i[0]),
    "vmap_slice": lambda t, i: jax.vmap(lambda j: jax.lax.dynamic_index_in_dim(t, j))(i[0]),
    "scalar": lambda t, i: t[i[0, 0]],
    "twice": lambda t, i: t[i] * t[i[::-1] + 1],
    "jit": lambda t, i: jax.jit(lambda t: jax.jit(jnp.cos)(t[i]) * jax.jit(lambda t: t[-i])(t))(t),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]) * t[-i])(t) + t[i],
    "scaled": lambda t, i: (3 * t / 2)[i],
    "small_ids": lambda t, i: t[i.astype(jnp.uint8)],
    "scan_after": lambda t, i: jax.lax.scan(lambda c, x: (c * x, c), t[i][0], t[i])[1],
    "unused": lambda t, i: jnp.ones(3),
    "stopped": lambda t, i: t[i] * jax.lax.stop_gradient(t).sum(),
}


@pytest.mark.parametrize("shape", [(7, 5), (3, 4, 2)])
@pytest.mark.parametrize("name", LOOKUPS)
def test_equals_jax_grad(name, shape):
    params = h.tree(0, shapes={"table": shape, "other_table": shape, "scale": ()})

    def loss(p, ids):
        found = LOOKUPS[name](p["table"], ids)
        weights = jnp.arange(found.size).reshape(found.shape) / found.size
        return jnp.sin(p["scale"] * found + weights).sum() + p["other_table"][ids].sum(), ids

    ours = jax.jit(ox.sparse_value_and_grad(loss, "table", has_aux=True))
    theirs = jax.jit(jax.value_and_grad(loss, has_aux=True))

    @settings(max_examples=25)
    @given(st.lists(st.integers(-10, 10), min_size=6, max_size=6))
    def check(ids):
        ids = np.reshape(ids, (2, 3))
        value, grads = ours(params, ids)
        assert [name for name in grads if h.is_sparse(grads[name])] == ["other_table", "table"]
        h.assert_close((value, h.densify(grads)), theirs(params, ids), atol=1e-5)

    check()


def model_loss(model):
    return lambda p, ids: jnp.square(model.apply(p, ids) - 1).sum()


IDS = jnp.array([1, 5, 1, 0, -2])


@pytest.mark.parametrize("make", models.MODELS)
def test_stock_layers(make):
    model = make()
    _, grads = ox.sparse_value_and_grad(model_loss(model), "embed")(model.params, IDS)
    assert named(grads)[model.table].indices.size == IDS.size
    h.assert_close(h.densify(grads), jax.grad(model_loss(model))(model.params, IDS), atol=1e-5)


@pytest.mark.parametrize("make", [models.linen, models.flax_nnx])
@pytest.mark.parametrize(
    ("stored", "used"), [("float32", "bfloat16"), ("float16", None), ("bfloat16", "float32")]
)
def test_half_and_cast_tables(make, stored, used):
    model, ids = make(used), jnp.array([1, 5, 0])
    params = optax.tree.cast(model.params, stored)
    _, grads = jax.jit(ox.sparse_value_and_grad(model_loss(model), "embed"))(params, ids)
    ours = named(grads)[model.table].to_dense()
    theirs = named(jax.jit(jax.grad(model_loss(model)))(params, ids))[model.table]
    assert ours.dtype == theirs.dtype
    h.assert_close(ours, theirs, jnp.finfo(jnp.bfloat16).eps.item())


def test_leaves_and_arguments_that_are_not_floats():
    model = {"embed": eqx.nn.Embedding(5, 2, key=jax.random.key(0)), "act": jnp.tanh, "n": IDS}

    def loss(m, how, *, ids):
        return getattr(m["act"](jax.vmap(m["embed"])(ids)), how)()

    _, grads = ox.sparse_value_and_grad(loss, "weight")(model, "sum", ids=IDS)
    assert (grads["act"], grads["n"].dtype) == (None, jax.dtypes.float0)
    h.assert_close(h.densify(grads["embed"]), eqx.filter_grad(loss)(model, "sum", ids=IDS)["embed"])


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda t: t[IDS] @ t.T, "tied output weights"),
        (lambda t: t[IDS].sum() + 0.1 * (t**2).sum(), "L2 term"),
        (lambda t: t[IDS].sum() + t.sum(), "used whole"),
        (lambda t: jax.jit(lambda t: t[IDS].sum() + jnp.abs(t).sum())(t), "used whole"),
        (lambda t: jax.lax.scan(lambda c, i: (c, t[i]), 0, IDS)[1], "inside scan"),
        (lambda t: jax.lax.cond(IDS[0] > 0, lambda: t[IDS], lambda: -t[IDS]), "cond"),
        (lambda t: t[IDS].sum() + t[:, IDS].sum(), "both by row and by column"),
        (lambda t: t[IDS, IDS], "whole rows or columns"),
        (lambda t: t[IDS, :2], "whole rows or columns"),
        (lambda t: t[:3], "sliced"),
        (lambda t: jnp.take_along_axis(t, jnp.zeros((1, 4), int), 0), "entry by entry"),
        (lambda t: t.at[0].set(0)[IDS], "cannot be sparse"),
    ],
)
def test_any_other_use_raises(use, cause):
    fn = ox.sparse_value_and_grad(lambda p: use(p["table"]).sum(), "table")
    with pytest.raises(ValueError, match=r"'table' cannot be sparse.*out of the mask") as error:
        fn(h.tree())
    assert cause in str(error.value)


@pytest.mark.parametrize("axis", [0, 1])
def test_microbatches_accumulate_and_stay_sparse(axis):
    def loss(table, ids):
        return jnp.sin(jnp.take(table, ids, axis)).sum()

    table, ids = h.tree()["table"], jnp.array([[0, 1], [1, 3], [3, 3]])
    grad = jax.jit(lambda ids: ox.sparse_value_and_grad(loss, True)(table, ids)[1])
    stacked = jax.lax.scan(lambda _, ids: (None, grad(ids)), None, ids)[1]
    tx = ox.lazy(ox.adam())
    for total in (stacked, sum(map(grad, ids))):
        h.assert_close((total / 3).to_dense(), jax.grad(loss)(table, ids) / 3)
        h.assert_close(h.run(tx, table, [total]), h.run(tx, table, [grad(ids)]))


def test_an_nnx_model_is_a_tree_unless_it_changes_itself():
    rngs, ids = nnx.Rngs(0), jnp.array([1, 3])
    model = nnx.Sequential(nnx.Embed(5, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    grad = ox.sparse_value_and_grad(lambda model: model(ids).sum(), "embedding")
    with pytest.raises(ValueError, match=r"changed 'layers\.1\.rngs\.count' in place"):
        grad(model)
    model.eval()
    assert grad(model)[1].layers[0].embedding.get_value().indices.tolist() == [1, 3]


def test_outside_jit_it_compiles_only_at_first_and_builds_no_table():
    table, ids = jnp.ones((1001, 4)), jnp.array([1, 2])
    value_and_grad = ox.sparse_value_and_grad(
        lambda t, ids: jnp.sin(jnp.take(t, ids, 0)).sum(), True
    )
    assert "scatter" not in str(jax.make_jaxpr(value_and_grad)(table, ids))
    value_and_grad(table, ids)
    with h.compilations() as seen:
        value_and_grad(table, ids)
    assert not seen
