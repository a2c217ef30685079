"""Bags that are given as a flat list of ids and their lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxx as ox
from tests import helpers as h

TABLE = h.tree()["table"]
LENGTHS = {  # With the number of ids, which decides the length of a piece.
    "short": ([2, 1, 0, 3], 6),
    "first and last empty": ([0, 0, 17, 1, 8, 0], 40),
    "long, with spare ids": ([70, 3, 16], 100),
    "one takes all": ([0, 48, 0, 0], 48),
    "all empty": ([0, 0, 0], 20),
    "one more than a piece each": ([5, 5, 5, 33], 48),
}


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_values_and_gradients_equal_pytorchs(name, mode, weighted):
    torch, (lengths, count) = pytest.importorskip("torch"), LENGTHS[name]
    rng, used = np.random.default_rng(0), sum(lengths)
    ids, weights = rng.integers(0, 16, count), rng.normal(size=count).astype("float32")
    table, factors = (torch.tensor(np.array(x), requires_grad=True) for x in (TABLE, weights))
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor(ids[:used]),
        table,
        torch.tensor(np.cumsum([0, *lengths[:-1]])),
        mode=mode,
        per_sample_weights=factors[:used] if weighted else None,
    )
    theirs.sin().sum().backward()
    weights[used:] = np.nan

    def loss(p, lengths):
        pooled = ox.embedding_bag(p[0], ids, p[1] if weighted else None, mode=mode, lengths=lengths)
        return jnp.sin(pooled).sum(), pooled

    sparse = ox.sparse_value_and_grad(loss, [True, False], has_aux=True)
    for grad in (sparse, jax.value_and_grad(loss, has_aux=True)):
        (_, pooled), grads = jax.jit(grad)([TABLE, weights], np.array(lengths))
        h.assert_close(pooled, theirs.detach().numpy(), atol=1e-5)
        expected = [table.grad.numpy(), factors.grad.numpy() if weighted else 0]
        h.assert_close(h.densify(grads), expected, atol=1e-4)


@jax.jit
def counted(ids, lengths):
    return ox.embedding_bag(jnp.ones((4, 1)), ids, lengths=lengths).ravel()


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([2, -5, 3], [2, 0, 3]), ([20, 20, 1], [20, 10, 0]), ([1, 2**31 - 1, 2**31 - 1], [1, 29, 0])],
)
def test_traced_lengths_are_never_negative_and_end_with_the_ids(lengths, expected):
    assert counted(jnp.zeros(30, int), jnp.array(lengths)).tolist() == expected


def test_lengths_whose_sum_wraps_around_end_with_the_ids():
    got = counted(jnp.zeros(2**16, int), jnp.full(2**16 + 2, 2**16))
    assert (got[0], got.sum()) == (2**16, 2**16)


def test_narrow_lengths_are_summed_wide():
    assert counted(jnp.zeros(600, int), jnp.full(3, 200, jnp.uint8)).tolist() == [200] * 3


def test_padding_inside_a_bag_is_not_counted():
    got = ox.embedding_bag(TABLE, np.array([3, -1, -99, -1]), mode="mean", lengths=[3, 1])
    h.assert_close(got, np.stack([TABLE[3], np.zeros(4)]))


def test_spare_ids_step_no_row():
    def loss(table):
        return ox.embedding_bag(table, jnp.arange(14), lengths=[1, 2]).sum()

    grad = jax.jit(ox.sparse_value_and_grad(loss, True))(TABLE)[1]
    end, _ = h.run(ox.lazy(ox.adam(weight_decay=0.1)), TABLE, [grad])
    assert np.flatnonzero((end != TABLE).any(1)).tolist() == [0, 1, 2]


def test_no_bags_and_no_ids():
    assert ox.embedding_bag(TABLE, np.arange(3), lengths=[]).shape == (0, 4)
    assert ox.embedding_bag(TABLE, [], mode="mean", lengths=[0, 0]).tolist() == [[0] * 4] * 2


def test_half_precision_is_rounded_once():
    got = ox.embedding_bag(jnp.ones((1, 1), jnp.bfloat16), jnp.zeros(4096, int), lengths=[4096])
    assert (got.dtype, got.item()) == (jnp.bfloat16, 4096)


def test_batches_can_be_mapped_over():
    ids, lengths = np.arange(32).reshape(2, 16) % 16, np.array([[9, 2], [0, 16]])

    def loss(table):
        pool = jax.vmap(lambda ids, n: ox.embedding_bag(table, ids, lengths=n))
        return (pool(ids, lengths) * jnp.array([[[1], [2]]])).sum()

    grad = h.densify(jax.jit(ox.sparse_value_and_grad(loss, True))(TABLE)[1])
    assert grad[:, 0].tolist() == [3] * 9 + [4] * 2 + [2] * 5


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([1, 2], [3, -1], "must not be negative, got -1"),
        ([1, 2, 3], [0, 2, 3], "add up to 5, but there are only 3 ids.*offsets"),
        ([1, 2], [2**32 + 1], "add up to 4294967297"),
        ([1, 2], [1.0], "lengths must be integers"),
        ([[1, 2]], [2], "must be flat"),
        ([1, 2], 2, "must be flat"),
    ],
)
def test_bad_lengths(ids, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ox.embedding_bag(TABLE, np.array(ids), lengths=np.array(lengths))


def test_offsets_in_the_place_of_weights_are_named():
    ids = np.array([1, 2, 3])
    with pytest.raises(ValueError, match="pass lengths="):
        ox.embedding_bag(TABLE, ids, np.array([0, 1, 2]))
    with pytest.raises(ValueError, match="pass lengths="):
        ox.embedding_bag(TABLE, ids, np.array([0, 2]))


@pytest.mark.thorough
@pytest.mark.usefixtures("native_kernels")
def test_scratch_follows_the_number_of_ids():
    tx, table = ox.adagrad(0.1, row_wise=True), jax.ShapeDtypeStruct((10**6, 64), "float32")

    def step(table, state, ids, lengths):
        def loss(table):
            return (ox.embedding_bag(table, ids, lengths=lengths) ** 2).sum()

        return h.stepper(tx)(table, state, ox.sparse_value_and_grad(loss, True)(table)[1])

    batch = jnp.zeros(32_000, int), jnp.zeros(2000, int)
    program = h.compiled(step, table, jax.eval_shape(tx.init, table), *batch)
    assert h.temporaries(program) < 1.5 * 32_000 * 64 * 4


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_length_beyond_32_bits_ends_where_the_ids_do(dtype):
    pool = jax.jit(lambda n: ox.embedding_bag(jnp.ones((4, 1)), jnp.arange(4), lengths=n))
    assert pool(np.array([2**32 + 1, 1], dtype)).ravel().tolist() == [4, 0]
