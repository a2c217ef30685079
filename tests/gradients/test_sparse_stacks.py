"""The gradient of a stack of tables, whose rows are named by two indices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import optaxx as ox
from optaxx._trees.paths import named
from tests import helpers as h

pytestmark = pytest.mark.jaxprs

TABLES, ROWS, WIDTH, IDS = 3, 500, 4, 6
EACH = np.arange(TABLES, dtype=np.int32)[:, None]


def scanned(look_up, **options):
    def lookups(stack, ids):
        def step(carry, inputs):
            found = look_up(*inputs)
            return jnp.sin(carry + found.sum()), found * carry

        return jax.lax.scan(step, jnp.ones((), stack.dtype), (stack, ids), **options)[1]

    return lookups


def unrolled(look_up):
    return lambda stack, ids: jnp.stack([look_up(stack, k, ids[k]) for k in range(TABLES)])


def with_a_traced_table(look_up):
    return lambda stack, ids: jax.lax.map(lambda k: look_up(stack, k, ids[k]), jnp.arange(TABLES))


def take(table, ids):
    return jnp.take(table, ids, 0, fill_value=0)


def flattened(stack, ids):
    return stack.reshape(TABLES * ROWS, *stack.shape[2:])[ids % ROWS + ROWS * EACH]


LOOKUPS = {
    "two_indices": lambda t, i: t[EACH, i],
    "filled": lambda t, i: t.at[EACH, i].get(mode="fill", fill_value=0),
    "clipped": lambda t, i: t.at[i, i].get(mode="clip"),
    "any_table": lambda t, i: t[i[::-1], i],
    "vmap": jax.vmap(lambda t, i: t[i]),
    "vmap_take": jax.vmap(take),
    "vmap_of_scalars": jax.vmap(jax.vmap(lambda t, i: t[i], (None, 0))),
    "vmap_of_pairs": lambda t, i: jax.vmap(lambda k, j: t[k, j])(i[0] % TABLES, i[1]),
    "along_an_axis": lambda t, i: jnp.take_along_axis(
        t, jnp.expand_dims(i % ROWS, range(2, t.ndim)), 1
    ),
    "scan": scanned(lambda t, i: t[i]),
    "scan_take": scanned(take),
    "scan_in_reverse": scanned(take, reverse=True, unroll=2),
    "scan_with_checkpoint": scanned(jax.checkpoint(lambda t, i: jnp.sin(take(t, i)))),
    "scan_of_scans": scanned(lambda t, i: jax.lax.map(lambda j: t[j], i)),
    "scan_after_a_cast": lambda t, i: scanned(take)(t.astype("float64"), i),
    "unrolled": unrolled(lambda t, k, i: t[k, i]),
    "unrolled_by_table": unrolled(lambda t, k, i: t[k][i]),
    "unrolled_take": unrolled(lambda t, k, i: take(t[k], i)),
    "traced": with_a_traced_table(lambda t, k, i: t[k, i]),
    "traced_by_table": with_a_traced_table(lambda t, k, i: take(t[k], i)),
    "iterated": lambda t, i: jnp.stack([take(table, i[k]) for k, table in enumerate(t)]),
    "unstacked": lambda t, i: jnp.unstack(t)[1][i],
    "split": lambda t, i: jnp.split(t, [1])[1][EACH[:2], i[:2]],
    "flattened": flattened,
    "later_tables": lambda t, i: t[1:][EACH[:2], i[:2]],
    "factors": lambda t, i: (t * jnp.arange(t.size).reshape(t.shape) / t.size)[EACH, i],
    "zeroed_first_rows": lambda t, i: t.at[:, 0].set(0)[EACH, i],
    "zeroed_row": lambda t, i: t.at[1, 2].set(0)[EACH, i],
    "bags": lambda t, i: t[EACH, i].sum(1),
}


def loss_of(look_up):
    def loss(stack, ids):
        found = look_up(stack, ids)
        return jnp.sin(found + jnp.arange(found.size).reshape(found.shape) / found.size).sum()

    return loss


def check_gradient(look_up, shape, axis=(0, 1)):
    stack = h.tree(shapes={"stack": shape}, dtype=np.float64)["stack"]
    ours = jax.jit(ox.sparse_value_and_grad(loss_of(look_up), True))
    theirs = jax.jit(jax.value_and_grad(loss_of(look_up)))
    some_id = st.integers(-3, 3) | st.integers(ROWS - 1, ROWS + 1)

    @given(st.lists(some_id, min_size=TABLES * IDS, max_size=TABLES * IDS))
    def check(ids):
        ids = np.reshape(ids, (TABLES, IDS))
        value, grad = ours(stack, ids)
        assert grad.axis == axis
        assert grad.values.size <= TABLES * IDS * WIDTH
        h.assert_close((value, h.densify(grad)), theirs(stack, ids))

    check()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("shape", [(TABLES, ROWS, WIDTH), (TABLES, ROWS)])
@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradient_is_as_large_as_what_was_read(name, shape):
    check_gradient(LOOKUPS[name], shape)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "look_up",
    [
        with_a_traced_table(lambda t, k, i: t[i, k]),
        unrolled(lambda t, k, i: t[:, k][i]),
        jax.vmap(take, (1, 0)),
        lambda t, i: scanned(take)(t.swapaxes(0, 1), i),
    ],
)
def test_the_tables_may_be_on_the_second_axis(look_up):
    check_gradient(look_up, (ROWS, TABLES, WIDTH))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, i: jax.vmap(lambda k, j: t[k][j])(i[:, 0], i),
        lambda t, i: jax.vmap(lambda k: t[k][i[0]])(jnp.arange(TABLES)),
        lambda t, i: jax.vmap(lambda k, j: take(take(t, k), j))(i[:2, 0], i[:2]),
        lambda t, i: t[i[:2, 0]][EACH[:2], i[:2]],
    ],
)
def test_tables_that_are_themselves_looked_up_still_have_rows(look_up):
    check_gradient(look_up, (TABLES, ROWS, WIDTH))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("over_tables", [jax.vmap, scanned])
def test_embedding_bag_on_each_table(over_tables):
    bags = over_tables(
        lambda t, i: ox.embedding_bag(t, i.reshape(2, -1).clip(max=ROWS - 1), mode="mean")
    )
    check_gradient(bags, (TABLES, ROWS, WIDTH))


@pytest.mark.parametrize("lengths", [None, np.array([[1, 0, 4], [2, 2, 2], [0, 0, 1]], np.int32)])
@pytest.mark.parametrize("ids_axis", [0, 1, None])
def test_vmap_of_embedding_bag_over_tables_equals_a_loop(ids_axis, lengths):
    stack, weights = h.tree(shapes={"stack": (TABLES, ROWS, WIDTH), "weights": (IDS,)}).values()
    ids = BATCH[[0, 0, 0]] - 1 if ids_axis is None else BATCH - np.eye(TABLES, IDS, dtype=int)

    def pooled(table, ids, weights, lengths):
        return jnp.sin(ox.embedding_bag(table, ids, weights, lengths=lengths))

    def mapped(stack, weights):
        given = {0: ids, 1: ids.T, None: ids[0]}[ids_axis]
        return jax.vmap(pooled, (0, ids_axis, None, 0))(stack, given, weights, lengths).sum()

    def looped(stack, weights):
        own = [None] * TABLES if lengths is None else lengths
        return sum(pooled(stack[k], ids[k], weights, own[k]).sum() for k in range(TABLES))

    ours, theirs = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(stack, weights) for f in (mapped, looped)
    )
    h.assert_close(ours, theirs, atol=1e-5)


@pytest.mark.usefixtures("x64")
def test_three_indices_name_a_row():
    check_gradient(lambda t, i: t[EACH, i, i[::-1]], (TABLES, 5, 7, WIDTH), axis=(0, 1, 2))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, ids):
        x = nn.Dense(WIDTH)(x + nn.Embed(ROWS, WIDTH)(ids))
        return x, x


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(ROWS, WIDTH, rngs=rngs)
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, ids):
        return self.dense(x + self.embed(ids))


X = jnp.ones((IDS, WIDTH))
BATCH = np.arange(TABLES * IDS).reshape(TABLES, IDS) % 5


def linen(lift, block=LinenBlock, **options):
    model = lift(block, variable_axes={"params": 0}, split_rngs={"params": True}, **options)()
    params = model.init(jax.random.key(0), X, BATCH)
    return params, lambda params: jnp.sin(model.apply(params, X, BATCH)[1]).sum()


def flax_nnx(lift, **options):
    blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), TABLES)
    )
    graph, params = nnx.split(blocks)
    run = lift(lambda x, block, ids: block(x, ids), **options)
    return params, lambda params: jnp.sin(run(X, nnx.merge(graph, params), BATCH)).sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda: linen(nn.scan),
        lambda: linen(nn.scan, nn.remat(LinenBlock)),
        lambda: linen(nn.vmap, in_axes=(None, 0)),
        lambda: flax_nnx(nnx.scan, in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry),
        lambda: flax_nnx(nnx.vmap, in_axes=(None, 0, 0)),
    ],
)
def test_an_embedding_layer_in_a_scanned_or_mapped_block(make):
    params, loss = make()
    grads = jax.jit(ox.sparse_value_and_grad(loss, "embedding"))(params)[1]
    (table,) = filter(h.is_sparse, named(grads).values())
    assert table.values.size == TABLES * IDS * WIDTH
    h.assert_close(h.densify(grads), jax.grad(loss)(params), atol=1e-5)


@pytest.mark.parametrize(
    ("look_up", "shape", "axis"),
    [
        (lambda t: t[BATCH[0]], (9, 8, 4), 0),
        (lambda t: t[:, BATCH[0]], (9, 8, 4), 1),
        (lambda t: t[BATCH[0], 0], (9, 1), 0),
        (lambda t: t[:, 0][BATCH[0]], (9, 1), 0),
        (lambda t: t[2][:3], (9, 8), 0),
        (lambda t: t[BATCH[0], 0].sum() + t[BATCH[0], 1:].sum(), (9, 8), 0),
        (lambda t: t[1].sum() + t[EACH, BATCH].sum(), (3, 8, 4), 0),
        (lambda t: t[:, BATCH[0]].sum() + t[EACH, BATCH].sum(), (3, 8, 4), (0, 1)),
    ],
)
def test_a_lookup_of_whole_blocks_makes_those_the_rows(look_up, shape, axis):
    def loss(table):
        return jnp.sin(look_up(table)).sum()

    table = h.tree(shapes={"table": shape})["table"]
    grad = jax.jit(ox.sparse_value_and_grad(loss, True))(table)[1]
    assert grad.axis == axis
    h.assert_close(h.densify(grad), jax.grad(loss)(table))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda t: jax.lax.map(lambda x: x[BATCH[0]] @ x.T, t), "scan.*tied output weights"),
        (lambda t: jax.lax.map(lambda x: x[:, BATCH[0] % 4], t), "scan.*by column"),
        (lambda t: jax.vmap(lambda x: x[BATCH[0]] @ x.T)(t), "tied output weights"),
        (lambda t: t.reshape(12, 8)[BATCH], "reshaped"),
        (lambda t: t.transpose(2, 0, 1)[BATCH % 4], "permuted"),
    ],
)
def test_any_other_use_of_a_stack_raises(use, cause):
    with pytest.raises(ValueError, match=cause):
        ox.sparse_value_and_grad(lambda t: use(t).sum(), True)(jnp.ones((3, 8, 4)))


def test_slices_of_a_stack_can_be_built_and_read():
    tables, ids = np.array([[0], [2]]), np.array([[1, 5, 1], [-1, 4, 0]])
    values = np.arange(12.0).reshape(2, 3, 2)
    slices = ox.IndexedSlices((tables, ids), values, (3, 5, 2), axis=(0, 1))
    expected = np.zeros((3, 5, 2))
    expected[0, 1], expected[2, 4], expected[2, 0] = [4, 6], [8, 9], [10, 11]

    h.assert_close(slices.to_dense(), expected)
    h.assert_close(jnp.zeros(slices.shape).at[slices.indices].add(slices.values), expected)
    again = ox.IndexedSlices(slices.indices, slices.values, slices.shape, slices.axis)
    h.assert_close((again + slices.coalesce()).to_dense(), 2 * expected)
    with pytest.raises(ValueError, match="a tuple with an array for each"):
        ox.IndexedSlices(ids, values, (3, 5, 2), axis=(0, 1))
    with pytest.raises(ValueError, match="the first axes"):
        ox.IndexedSlices((tables, ids), values, (3, 5, 2), axis=(1, 2))
