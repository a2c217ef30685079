import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxx as ox
from tests import helpers as h

TABLE = h.tree()["table"]
IDS = np.array([[1, 5, 1], [0, -1, -99], [-1, -1, -16], [15, 2, 3]])
REAL = (IDS >= 0) & (len(TABLE) > IDS)
WEIGHTS = np.random.default_rng(0).normal(size=IDS.shape).astype(np.float32)


def plain(table, ids, weights=None, *, mode="sum"):
    real = (ids >= 0) & (ids < len(table))
    factors = real * (1.0 if weights is None else weights)
    total = (table[jnp.where(real, ids, 0)] * factors[..., None]).sum(-2)
    return total / jnp.maximum(real.sum(-1, keepdims=True), 1) if mode == "mean" else total


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_equals_pytorch(mode, weighted):
    torch = pytest.importorskip("torch")
    table = torch.tensor(np.pad(TABLE, ((0, 1), (0, 0))), requires_grad=True)
    weights = torch.tensor(WEIGHTS, requires_grad=True) if weighted else None
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor(np.where(REAL, IDS, 16)),
        table,
        mode=mode,
        per_sample_weights=weights,
        padding_idx=16,
    )
    theirs.sin().sum().backward()

    def bag(p):
        return ox.embedding_bag(p["table"], IDS, p["weights"] if weighted else None, mode=mode)

    params = {"table": TABLE, "weights": WEIGHTS}
    h.assert_close(bag(params), theirs.detach().numpy())
    grads = ox.sparse_value_and_grad(lambda p: jnp.sin(bag(p)).sum(), "table")(params)[1]
    h.assert_close(grads["table"].to_dense(), table.grad[:16].numpy())
    h.assert_close(grads["weights"], weights.grad.numpy() if weighted else 0)


FORMS = {
    "plain": lambda f, t, w: f(t, IDS),
    "weighted_mean": lambda f, t, w: f(t, IDS, w, mode="mean"),
    "one_bag": lambda f, t, w: f(t, IDS[0], w[0]),
    "bags_of_one": lambda f, t, w: f(t, IDS[..., None], w[..., None]),
    "long": lambda f, t, w: f(t, np.tile(IDS, 9), jnp.tile(w, 9)),
    "vmap": lambda f, t, w: jax.vmap(lambda i, w: f(t, i, w))(IDS, w),
    "scan": lambda f, t, w: jax.lax.map(
        lambda x: f(t, *x), (IDS.reshape(2, 2, 3), w.reshape(2, 2, 3))
    ),
    "twice": lambda f, t, w: f(t, IDS) * f(t, IDS[::-1]) + f(t, IDS, w) + t[IDS[:, 0]],
    "checkpoint": lambda f, t, w: jax.checkpoint(lambda t: jnp.sin(jax.jit(f)(t, IDS, w)))(t),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_equals_the_plain_form_with_its_gradients(name):
    def loss(f):
        return lambda p: jnp.sin(FORMS[name](f, p["table"], p["weights"])).sum()

    params = {"table": TABLE, "weights": jnp.asarray(WEIGHTS)}
    expected = jax.jit(jax.value_and_grad(loss(plain)))(params)
    ours = loss(ox.embedding_bag)
    h.assert_close(jax.jit(jax.value_and_grad(ours))(params), expected, atol=1e-5)
    value, grads = jax.jit(ox.sparse_value_and_grad(ours, "table"))(params)
    h.assert_close((value, h.densify(grads)), expected, atol=1e-5)
    g = grads["table"]
    others = jax.jit(lambda g: [ox.IndexedSlices(g.indices, g.values, g.shape), g.coalesce()])(g)
    h.assert_close(h.densify(others), [h.densify(g)] * 2)


def test_padding_touches_no_row_and_hides_nans():
    table, ids = TABLE.at[0].set(jnp.nan).at[-1].set(jnp.nan), jnp.array([[3, -1, -16]])
    weights = jnp.array([[1.0, jnp.nan, jnp.inf]])
    value, grad = ox.sparse_value_and_grad(lambda t: ox.embedding_bag(t, ids, weights).sum(), True)(
        table
    )
    h.assert_close(value, TABLE[3].sum())
    end, _ = h.run(ox.lazy(ox.adam(weight_decay=0.1)), TABLE, [grad])
    assert np.flatnonzero((end != TABLE).any(1)).tolist() == [3]


def test_half_precision_is_summed_wide():
    got = ox.embedding_bag(jnp.ones((1, 1), jnp.bfloat16), jnp.zeros((1, 1024), int))
    assert (got.dtype, got.item()) == (jnp.bfloat16, 1024)


def test_empty_bags_and_batches():
    assert ox.embedding_bag(TABLE, np.zeros((2, 0), int), mode="mean").tolist() == [[0] * 4] * 2
    assert ox.embedding_bag(TABLE, np.zeros((0, 3), int)).shape == (0, 4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS, IDS), "table must hold floats"),
        ((TABLE[0], IDS), "table must have shape"),
        ((TABLE, WEIGHTS), "ids must be integers"),
        ((TABLE, 3), "ids must have shape"),
        ((TABLE, IDS, WEIGHTS[0]), "weights must have the shape of ids"),
    ],
)
def test_bad_input(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.embedding_bag(*args)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "bag",
    [
        lambda t, i, w: ox.embedding_bag(t, i),
        lambda t, i, w: ox.embedding_bag(t, i, w, mode="mean"),
        lambda t, i, w: jax.vmap(lambda i, w: ox.embedding_bag(t, i, w))(i, w),
        lambda t, i, w: t[i].sum(1),
        lambda t, i, w: jnp.take(t, i, axis=0).mean(1),
        lambda t, i, w: (t[i] * w[..., None]).sum(1),
    ],
)
def test_the_gradient_has_one_row_for_each_bag(bag, dtype):
    table, ids, weights = jnp.ones((100, 64), dtype), jnp.ones((32, 20), int), jnp.ones((32, 20))
    grad = ox.sparse_value_and_grad(lambda t: (bag(t, ids, weights) ** 2).sum(), True)
    slices = jax.eval_shape(grad, table)[1]
    assert sum(x.size for x in jax.tree.leaves(slices)) <= 32 * 64 + 2 * ids.size
    assert slices.dtype == dtype


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("shape", [(4096, 1), (1, 4096), (64, 64)])
def test_a_half_precision_tables_gradient_is_summed_in_float32(dtype, shape):
    def loss(table):
        return ox.embedding_bag(table, jnp.zeros(shape, int)).sum()

    table = jnp.zeros((4, 2), dtype)
    sparse = jax.jit(ox.sparse_value_and_grad(loss, True))(table)[1]
    for grad in (jax.jit(jax.grad(loss))(table), h.densify(sparse)):
        assert (grad.dtype, grad[:2, 0].tolist()) == (dtype, [4096, 0])


@pytest.mark.parametrize("ids", [np.array([[1, 2**40]]), jnp.array([[1, 16]]), [[1, 16]]], ids=repr)
def test_a_known_id_past_the_table_raises(ids):
    for bag in (
        ox.embedding_bag,
        lambda table, ids: jax.jit(lambda t: ox.embedding_bag(t, ids))(table),
    ):
        with pytest.raises(ValueError, match="only 16 rows"):
            bag(TABLE, ids)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    ("ids", "lengths"),
    [([[1, 16], [2, -1], [-1, -1]], None), ([1, 16, 2, -1, 99], [2, 2, 0])],
)
def test_a_traced_id_past_the_table_makes_only_its_own_bag_nan(ids, lengths, mode):
    bag = jax.jit(lambda ids, lengths: ox.embedding_bag(TABLE, ids, lengths=lengths, mode=mode))
    got = bag(np.array(ids), lengths and np.array(lengths))
    np.testing.assert_array_equal(got, [np.full(4, np.nan), TABLE[2], np.zeros(4)])


def test_the_ids_after_the_last_bag_may_be_anything():
    h.assert_close(ox.embedding_bag(TABLE, np.array([2, 99]), lengths=[1]), TABLE[2:3])


def test_an_empty_stack_of_tables():
    pooled = jax.vmap(ox.embedding_bag)(jnp.ones((0, 5, 3)), jnp.zeros((0, 4, 2), int))
    assert pooled.shape == (0, 4, 3)
