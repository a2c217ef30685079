"""The native kernels, their twins and NumPy agree. `make test-sanitized` runs this file too."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optaxx._tables import bag_sums, gather_scatter, pooling
from optaxx._tables.bags import Bags
from optaxx._tables.gather_scatter import PADDING
from optaxx._tables.kernels import library
from tests import helpers as h

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("native_kernels")]
DTYPES = ["float32", "float16", "bfloat16"]


def eighths(rng, shape):
    """Sums and products of these are exact in float32, in any order."""
    return (rng.integers(-16, 17, shape) / 8).astype(np.float32)


@st.composite
def problems(draw):
    """A table, and bags with padding and repeats. The largest are shared among threads."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    rows = rng.choice([1, 2, 33, 5000, 70_000])
    width = rng.choice([1, 3, 8, 20, 64, 127, 200])
    count = rng.choice([1, 7, 900])
    length = rng.choice([1, 2, 9])
    ids = rng.integers(0, min(rows, rng.choice([40, rows])), (count, length), np.int32)
    ids[rng.random(ids.shape) < rng.choice([0, 0.3, 0.3, 1])] = PADDING
    lengths = None
    if rng.random() < 0.5:
        ids = ids.ravel()
        lengths = rng.multinomial(ids.size, rng.dirichlet([0.5] * count)).astype(np.int32)
    weights = eighths(rng, ids.shape) if rng.random() < 0.5 else None
    table = eighths(rng, (rows, width)).astype(jnp.dtype(rng.choice(DTYPES)))
    return table, Bags(ids, eighths(rng, (count, width)), weights, lengths)


def entries(bags):
    """The id, the bag and the weight of each id that is not padding, and where those ids are."""
    lengths = bags.ids.shape[1] if bags.lengths is None else bags.lengths
    owners = np.repeat(np.arange(len(bags.values)), lengths)
    weights = np.ones(bags.ids.size) if bags.weights is None else bags.weights.ravel()
    real = bags.ids.ravel() != PADDING
    return bags.ids.ravel()[real], owners[real], weights[real, None], real


def check(kernel, expected, *args, rtol=0, **options):
    native = jax.jit(functools.partial(kernel, **options)).lower(*args)
    assert "@optaxx_" in native.as_text()
    twin = jax.jit(functools.partial(kernel.twin, **options))
    for result in native.compile()(*args), twin(*args):
        h.assert_close(result, expected, rtol, 0)


@pytest.mark.thorough
@settings(max_examples=25)
@given(problems())
def test_pooling_and_its_dot_products(problem):
    table, bags = problem
    ids, owners, weights, real = entries(bags)
    pooled = np.zeros(bags.values.shape)
    np.add.at(pooled, owners, weights * table[ids].astype(float))
    check(pooling.pool, pooled, table, bags.ids, bags.weights, bags.lengths)

    dots = np.zeros(real.shape)
    dots[real] = (table[ids].astype(float) * bags.values[owners]).sum(1)
    check(pooling.dots, dots.reshape(bags.ids.shape), table, bags.ids, bags.values, bags.lengths)


@pytest.mark.thorough
@settings(max_examples=25)
@given(problems(), st.sampled_from([False, False, True]))
def test_summing_by_id_and_adding_to_a_table(problem, cleared):
    table, bags = problem
    ids, owners, weights, _ = entries(bags)
    bound = bag_sums.bound_for(len(table))
    room = min(bags.ids.size, bound)
    found, places = np.unique(ids, return_inverse=True)
    distinct = np.pad(found, (0, room - len(found)), constant_values=PADDING).astype(np.int32)
    sums = np.zeros((room, table.shape[1]), np.float32)
    np.add.at(sums, places, weights * bags.values[owners])

    def plus(rows):
        total = table.astype(float)
        total[found] += rows[: len(found)]
        return total.astype(table.dtype)

    check(bag_sums.merge, (distinct, sums), bags, bound=bound)
    check(bag_sums.add, plus(sums), table, bags, merged=False)
    check(bag_sums.add, plus(sums), table, Bags(distinct[:, None], sums), merged=True)

    factors = 2.0 ** (np.arange(room, dtype=np.float32) % 3 - 1)
    scaled = bag_sums.Sums(bags, factors, np.bool_(cleared))
    rows = sums * factors[:, None] * (not cleared)
    check(bag_sums.add_sums, plus(rows), table, scaled)
    check(bag_sums.add_sums, plus(rows)[None], table[None], scaled, depth=2)
    check(bag_sums.squares, (rows.astype(float) ** 2).sum(1), scaled, bound=bound, rtol=2e-6)


@pytest.mark.parametrize("dtype", [*DTYPES, "int8", "int32", "bool"])
@pytest.mark.parametrize("shape", [(1,), (9000,), (50, 3), (9000, 37), (50, 2, 4)])
def test_taking_and_putting_rows(shape, dtype):
    rng = np.random.default_rng(0)
    table = rng.integers(0, 2 if dtype == "bool" else 100, shape).astype(jnp.dtype(dtype))
    rows = np.flatnonzero(rng.random(len(table)) < 0.7).astype(np.int32)
    ids = np.append(rows, [len(table), PADDING]).astype(np.int32)
    taken = np.concatenate([table[rows], np.zeros((2, *shape[1:]), table.dtype)])
    check(gather_scatter.take_rows, taken, table, ids)
    check(gather_scatter.take_rows, taken[::-1], table, ids[::-1])

    expected = table.copy()
    expected[rows] = taken[::-1][: len(rows)]
    check(gather_scatter.put_rows, expected, table, ids, taken[::-1])
    if len(table) % 2 == 0:
        stack = 2, -1, *shape[1:]
        args = table.reshape(stack), ids, taken[::-1]
        check(gather_scatter.put_rows, expected.reshape(stack), *args, depth=2)


@pytest.mark.parametrize(
    ("mode", "expected"), [("fill", [7, 0, 2, 7, 7]), ("clip", [0, 0, 2, 2, 2])]
)
def test_a_models_own_lookup_keeps_its_mode(mode, expected):
    table = np.arange(3, dtype=np.float32)[:, None]
    starts = np.array([[-1], [0], [2], [3], [PADDING]], np.int32)
    expected = np.array(expected)[:, None]
    check(gather_scatter.gather_rows, expected, table, starts, mode=mode, fill_value=7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 2, 4, 64])
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_every_half_precision_value_is_read_and_rounded_as_in_numpy(dtype, width):
    table = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(-1, width)
    wide = table.astype(np.float32)
    ids = np.arange(len(table), dtype=np.int32)[:, None]

    def assert_equal(actual, expected):
        """XLA flushes a subnormal float32 to zero, and bfloat16 has those."""
        normal = ~(abs(wide) < 1e-30) | (wide == 0)
        actual, expected = (np.asarray(x, np.float32)[normal] for x in (actual, expected))
        np.testing.assert_array_equal(actual, expected)

    assert_equal(pooling.pool(table, ids, None, None), wide)
    gap = np.nan_to_num(np.roll(wide.ravel(), -1).reshape(wide.shape) - wide, posinf=0, neginf=0)
    gap[wide == jnp.finfo(dtype).max] = abs(gap).max()
    for share in 0.25, 0.5, 0.75:  # Of the way to the next value. A half is a tie.
        step = np.where(abs(gap) < 1e-30, 0, gap * np.float32(share))
        added = bag_sums.add(table, Bags(ids, step), merged=True)
        assert_equal(added, (wide + step).astype(table.dtype))


def floats(*shape):
    return np.ones(shape, np.float32)


def results(*shapes, dtype="float32"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def grouped(room, count):
    return [
        *results((room,), (room,), (count,), dtype="int32"),
        *results((count,)),
        *results((5, count), dtype="int32"),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_no_id_and_no_length_leads_out_of_bounds(seed):
    """Our own code never passes such lengths. It takes the sanitizers to see most mistakes here."""
    rng, odd = np.random.default_rng(seed), [-(2**31), -1, 0, 1, 4, 5, 6, 39, 40, 41, 2**31 - 1]
    ids, ends, rows = (rng.choice(odd, size).astype(np.int32) for size in (40, 6, 6))
    table, values, weights, factors = floats(5, 11), floats(6, 11), floats(40), floats(6)

    distinct, *_ = library.call("group", grouped(5, 40), ids, weights, ends, bound=5)
    assert set(distinct.tolist()) <= {*range(5), PADDING}
    (pooled,) = library.call("pool", results((6, 11)), table, ids, weights, ends)
    (squares,) = library.call("squares", results((6,)), table, ids, weights, ends, factors)
    h.assert_close(squares, (pooled**2).sum(1))
    added = library.call_in_place("add", table, rows, table, ids, weights, ends, factors)
    assert added.sum() == table.sum() + pooled[(rows >= 0) & (rows < 5)].sum()
    library.call("dots", results((40,)), table, ids, ends, values)[0].block_until_ready()
    (taken,) = library.call("take", results((40, 11)), table, ids)
    assert taken[:, 0].tolist() == ((ids >= 0) & (ids < 5)).tolist()
    written = library.call_in_place("put", table, rows, 2 * values)
    assert (written[:, 0] == 2).tolist() == np.isin(range(5), rows).tolist()


IDS, ENDS = np.arange(4, dtype=np.int32), np.array([2, 4], np.int32)
TABLE = floats(5, 3)
MISFITS = {
    "group, little room": ("group", grouped(3, 4), IDS, floats(4), ENDS),
    "group, short results": ("group", grouped(4, 3), IDS, floats(4), ENDS),
    "pool, few weights": ("pool", results((2, 3)), TABLE, IDS, floats(3), ENDS),
    "pool, few sums": ("pool", results((1, 3)), TABLE, IDS, None, ENDS),
    "pool, narrow sums": ("pool", results((2, 2)), TABLE, IDS, None, ENDS),
    "pool, bytes": ("pool", results((2, 3)), TABLE.astype("int8"), IDS, None, ENDS),
    "squares, few results": ("squares", results((1,)), TABLE, IDS, None, ENDS, None),
    "squares, few factors": ("squares", results((4,)), TABLE, IDS, None, IDS, floats(2)),
    "add, few ends": ("add", None, TABLE, IDS, TABLE, IDS, None, ENDS, None),
    "add, wide values": ("add", None, TABLE, ENDS, floats(5, 4), IDS, None, ENDS, None),
    "dots, few values": ("dots", results((4,)), TABLE, IDS, ENDS, floats(1, 3)),
    "dots, few results": ("dots", results((3,)), TABLE, IDS, ENDS, floats(2, 3)),
    "take, few results": ("take", results((3, 3)), TABLE, IDS),
    "take, narrow results": ("take", results((4, 3), dtype="float16"), TABLE, IDS),
    "put, few values": ("put", None, TABLE, IDS, floats(3, 3)),
    "put, a scalar table": ("put", None, floats(), IDS, floats(4)),
}


@pytest.mark.parametrize("case", MISFITS)
def test_shapes_that_do_not_fit_are_refused(case):
    name, shapes, *operands = MISFITS[case]
    options = {"bound": 5} if name == "group" else {}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"do not fit|must be float"):
        if shapes is None:
            jax.block_until_ready(library.call_in_place(name, *operands))
        else:
            jax.block_until_ready(library.call(name, shapes, *operands, **options))


STEP = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, optaxx

rng = np.random.default_rng(0)
table, weights = rng.standard_normal((9000, 40), "f"), rng.standard_normal((2000, 9), "f")
ids = rng.zipf(1.2, weights.shape) % len(table)
tx = optaxx.adagrad(0.1, row_wise=True)

@jax.jit
def step(table, weights):
    loss = lambda p: (optaxx.embedding_bag(p[0], ids, p[1]) ** 2).sum()
    grads = optaxx.sparse_value_and_grad(loss, [True, False])([table, weights])[1]
    return table + tx.update(grads[0], tx.init(table))[0], grads[1]

print(hashlib.sha256(np.concatenate(step(table, weights), axis=None)).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux, two cores")
def test_the_number_of_threads_changes_no_bit():
    one, many = (subprocess.check_output([sys.executable, "-c", STEP, n]) for n in ("1", "64"))
    assert one == many
