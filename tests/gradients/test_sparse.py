import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify, io_callback

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h
from tests import models

pytestmark = pytest.mark.jaxprs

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
    "constant_row": lambda t, i: t[i] + t[0][None, None],
    "constant_rows": lambda t, i: t[i].sum(0) * t[::2].sum() + t[1:3].sum(),
    "constant_columns": lambda t, i: t[:, 1:3],
    "row_range": lambda t, i: jax.lax.dynamic_slice_in_dim(t, i[0, 0], 2),
    "row_ranges": lambda t, i: jax.vmap(lambda j: jax.lax.dynamic_slice_in_dim(t, j, 2))(i[0]),
    "some_columns": lambda t, i: t[i, 1:3],
    "every_other_column": lambda t, i: t[:, ::2][i],
    "entries": lambda t, i: t[i, i[::-1]],
    "sorted": lambda t, i: jnp.sort(t, 0)[i],
    "along_an_axis": lambda t, i: jnp.take_along_axis(t, jnp.argmax(t, 0, keepdims=True), 0),
    "later_rows": lambda t, i: t[1:][i],
    "zeroed_row": lambda t, i: t.at[2].set(0)[i],
    "zeroed_rows": lambda t, i: t.at[jnp.array([0, 2, 2])].set(0)[i],
    "zeroed_part": lambda t, i: t.at[1, :2].set(0)[i],
    "masked_row": lambda t, i: jnp.where(jax.lax.broadcasted_iota(int, t.shape, 0) == 1, 0, t)[i],
    "joined": lambda t, i: jnp.concatenate([jnp.zeros_like(t[:1]), t])[i],
    "padded": lambda t, i: jnp.pad(t, 1)[i],
    "factors": lambda t, i: (-t * jnp.arange(t.size).reshape(t.shape) / t.size)[i],
    "nonlinear": lambda t, i: jnp.tanh(t)[i],
    "complex": lambda t, i: ((t * (1 + 2j))[i] ** 2).imag,
    "bag": lambda t, i: t[i].sum(1),
    "weighted_bag": lambda t, i: (t[i] * jnp.expand_dims(i / 9, range(2, t.ndim + 1))).mean(1),
    "scan": lambda t, i: jax.lax.map(lambda j: t[j], i),
    "rnn": lambda t, i: jax.lax.scan(
        lambda c, j: (jnp.tanh(c * t[j]), c), t[i[0]], i, reverse=True
    )[1],
    "nested_scans": lambda t, i: jax.lax.map(lambda j: jax.lax.map(lambda k: t[k] * t[0], j), i),
    "loop": lambda t, i: jax.lax.fori_loop(0, 2, lambda k, c: jnp.sin(c + t[i[k]]), 0 * t[i[0]]),
    "chunked_softmax": lambda t, i: jax.lax.map(
        jax.checkpoint(lambda j: jax.nn.logsumexp(t[j])), i
    ),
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


def test_a_transposed_table():
    def loss(t):
        return jnp.sin(t.T[jnp.array([1, 1, 3])]).sum()

    grad = ox.sparse_value_and_grad(loss, True)(h.tree()["table"])[1]
    assert grad.axis == 1
    h.assert_close(grad.to_dense(), jax.grad(loss)(h.tree()["table"]))


def test_a_zeroed_padding_row_is_not_listed():
    grad = ox.sparse_value_and_grad(lambda t: t.at[0].set(0)[jnp.array([0, 3])].sum(), True)
    assert grad(h.tree()["table"])[1].indices.tolist() == [16, 3]


def test_a_table_with_one_row():
    layer = nnx.Embed(1, 4, rngs=nnx.Rngs(0))
    grads = ox.sparse_value_and_grad(lambda e: e(jnp.zeros(3, int)).sum(), "embedding")(layer)[1]
    assert named(grads)["embedding"].to_dense().tolist() == [[3] * 4]


def test_a_complex_table():
    def loss(t):
        return (t * (1 + 2j))[jnp.array([1, 1, 3])].real.sum()

    table = h.tree()["table"] * (1 - 1j)
    grad = ox.sparse_value_and_grad(loss, True)(table)[1]
    np.testing.assert_allclose(grad.to_dense(), jax.grad(loss)(table), 1e-6)


@pytest.mark.parametrize(
    "lossy",
    [
        lambda g: g.astype(jnp.float8_e5m2).astype(g.dtype),
        lambda g: jax.lax.reduce_precision(g, 5, 2),
    ],
)
def test_a_backward_pass_that_rounds_the_sum(lossy):
    rounded = jax.custom_vjp(lambda x: x)
    rounded.defvjp(lambda x: (x, None), lambda _, g: (lossy(g),))

    def loss(t):
        return 1.1 * rounded(t)[jnp.array([1, 1, 1, 3])].sum()

    grad = ox.sparse_value_and_grad(loss, True)(h.tree()["table"])[1]
    assert grad.to_dense()[:4, 0].tolist() == [0, 3.5, 0, 1]


def model_loss(model):
    return lambda p, ids: jnp.square(model.apply(p, ids) - 1).sum()


IDS = jnp.array([1, 5, 1, 0, -2])


@pytest.mark.parametrize("make", models.MODELS)
def test_stock_layers(make):
    model = make()
    _, grads = jax.jit(ox.sparse_value_and_grad(model_loss(model), "embed"))(model.params, IDS)
    assert named(grads)[model.table].indices.size == IDS.size
    h.assert_close(
        h.densify(grads), jax.jit(jax.grad(model_loss(model)))(model.params, IDS), atol=1e-5
    )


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
        (
            lambda t: jax.lax.scan(lambda c, row: (c, jnp.sin(row)), 0, t)[1],
            "a scan runs over its rows",
        ),
        (lambda t: jax.lax.map(lambda i: t[i] @ t.T, IDS), "tied output weights"),
        (lambda t: jax.lax.scan(lambda c, i: (2 * c, c[i]), t, IDS)[1], "carry of a scan"),
        (lambda t: jax.lax.cond(IDS[0] > 0, lambda: t[IDS], lambda: -t[IDS]), "cond"),
        (lambda t: t[IDS].sum() + t[:, IDS].sum(), "both by row and by column"),
        (lambda t: t.reshape(8, 8)[IDS], "reshaped"),
        (lambda t: jnp.cumsum(t, 0)[IDS], "'cumsum', which optaxx cannot follow"),
        (lambda t: t[::-1][IDS], "'rev', which optaxx cannot follow"),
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


@pytest.mark.thorough
def test_more_lookups_than_python_has_frames():
    def loss(table):
        return sum(table[np.array([k % 7])].sum() for k in range(1100))

    grad = jax.eval_shape(ox.sparse_value_and_grad(loss, True), h.tree()["table"])[1]
    assert repr(grad) == "IndexedSlices(1100 rows of float32[16, 4])"


@pytest.mark.parametrize("look_up", [lambda t, i: t[i], lambda t, i: jax.lax.map(t.__getitem__, i)])
@pytest.mark.parametrize(("last_id", "is_bad"), [(15, False), (16, True)])
def test_checkify_sees_a_bad_id(look_up, last_id, is_bad):
    grad = ox.sparse_value_and_grad(lambda t, ids: look_up(t, ids).sum(), True)
    checked = jax.jit(checkify.checkify(grad, errors=checkify.index_checks))
    error, _ = checked(h.tree()["table"], jnp.array([[1, last_id]]))
    assert ("out-of-bounds" in (error.get() or "")) == is_bad


def test_a_backward_scan_may_print_but_have_no_other_side_effect():
    table, ids, seen = h.tree()["table"], jnp.array([1, 5, 1]), []

    def loss(table, effect):
        def one_round(total, i):
            effect(table[i])
            return total + jnp.sin(table[i]).sum(), None

        return jax.lax.scan(jax.checkpoint(one_round), 0.0, ids)[0]

    def printing(row):
        jax.debug.callback(seen.append, row)

    expected = jax.grad(loss)(table, printing)
    jax.effects_barrier()
    calls = len(seen)
    h.assert_close(ox.sparse_value_and_grad(loss, True)(table, printing)[1].to_dense(), expected)
    jax.effects_barrier()
    assert len(seen) == 2 * calls

    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(lambda x: (x, None), lambda _, g: (io_callback(np.asarray, jax.typeof(g), g),))
    with pytest.raises(ValueError, match="scan with side effects"):
        ox.sparse_value_and_grad(lambda t: jax.lax.map(lambda i: logged(t[i]), ids).sum(), True)(
            table
        )


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda t, i: (t[i] @ t.T).sum(), "sampled softmax"),
        (lambda t, i: t[i].sum() + (t**2).sum(), "penalty only on the rows"),
        (lambda t, i: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[i].sum(), "after the lookup"),
    ],
)
def test_a_refusal_says_what_to_do(loss, advice):
    with pytest.raises(ValueError, match=advice):
        ox.sparse_value_and_grad(loss, True)(h.tree()["table"], jnp.array([1, 3]))
