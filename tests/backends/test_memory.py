"""Compiled temporaries, which decide the speed on CPU and do not depend on noise."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from benchmarks import dense, stacks
from tests import helpers as h

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        jax.default_backend() != "cpu" or jax.device_count() > 1, reason="needs a lone CPU device"
    ),
]
TREES = {
    "matrices": [(512, 2048), (2048, 512), (512,)] * 4,
    "odd": [(1_000_003,), (1009, 997), (101, 103, 107), (31, 37, 29, 33), (7,)] * 2,
}
ADAMW = optax.chain(ox.clip_by_global_norm(1.0), ox.adam(weight_decay=0.01))
INT8 = ox.adam(weight_decay=0.01, state_dtype=jnp.int8)
ROWS, WIDTH = 1_000_000, 64


def share(tx, shapes, grad_dtype, dtype=jnp.float32):
    """Temporaries over the model's size in float32."""
    params, grads = ([jax.ShapeDtypeStruct(s, t) for s in shapes] for t in (dtype, grad_dtype))
    program = h.compiled(h.stepper(tx), params, jax.eval_shape(tx.init, params), grads)
    return h.temporaries(program) / (4 * sum(map(math.prod, shapes)))


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(
    ("tx", "dtype", "limit"),
    [
        (ADAMW, jnp.float32, 0.05),
        (ox.adamax(state_dtype=jnp.bfloat16), jnp.float32, 0.05),
        (ox.dynamic_loss_scale(ADAMW), jnp.float16, 0.05),
        (ox.skip_nonfinite(ADAMW), jnp.bfloat16, 0.01),
        (ox.lamb(weight_decay=0.01), jnp.float32, 0.5),
    ],
)
def test_dense_steps(tx, dtype, limit, tree):
    assert share(tx, TREES[tree], dtype) < limit


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("period", [-1, 5])
def test_the_deberta_recipe_with_master_weights(dtype, period):
    tx = ox.recipes.deberta(100, fp16=True, lookahead_k=period)
    assert share(tx, TREES["matrices"], dtype, dtype) < 0.05


@pytest.mark.parametrize(
    "tx",
    [
        ox.recipes.deberta(100, fp16=True, accumulation_steps=4),
        ox.dynamic_loss_scale(ox.accumulate(ox.master_weights(ADAMW), 4)),
        ox.dynamic_loss_scale(ox.master_weights(ox.accumulate(ADAMW, 4))),
    ],
)
def test_accumulation_is_in_place(tx):
    assert share(tx, TREES["matrices"], jnp.float16, jnp.float16) < 0.05


@pytest.mark.parametrize("name", dense.COMPACT)
@pytest.mark.slow
def test_compact_steps(name):
    bytes_each = 4 * share(dense.COMPACT[name], TREES["matrices"], jnp.bfloat16, jnp.bfloat16)
    two_leaves = 4 * 2 / 8  # In float32, of the eight.
    assert bytes_each < (two_leaves + 0.01 if "24-bit" in name else 0.1)


@pytest.mark.parametrize(("name", "moments"), [*zip(dense.ANY_RULE, (1, 2, 4), strict=True)])
def test_compact_state_stores_no_moment_in_float32(name, moments):
    assert 4 * share(dense.ANY_RULE[name][0], TREES["matrices"], jnp.float32) < 1.05 * moments


def test_the_norm_of_a_float16_convolution_is_one_flat_loop():
    tx, kernel = ox.clip_by_global_norm(1.0), jax.ShapeDtypeStruct((3, 3, 100, 64), jnp.float16)
    program = h.compiled(lambda g: tx.update(g, tx.init(g))[1], kernel, donate=())
    assert set(re.findall(r"(\w+)\[3,3,100,64\]", program.as_text())) == {"f16"}


def passes_over_the_table(program):
    """The kernels that write a whole table. One that does so in place needs no temporary."""
    text = program.as_text()
    roots = re.findall(rf"ROOT \S+ = \w+\[{ROWS},{WIDTH}\]\S* ([\w-]+)\(", text)
    native = re.findall(rf'= \w+\[{ROWS},{WIDTH}\].*custom_call_target="optaxx_(?:add|put)"', text)
    assert "scatter" in roots or native
    return set(roots) - {"fusion", "scatter", "custom-call"}


SPARSE = {
    "lazy": (ox.lazy(ox.adam()), jnp.float32),
    "stock": (ox.lazy(optax.adamw(0.1)), jnp.float32),
    "scaled": (ox.dynamic_loss_scale(ox.lazy(ADAMW)), jnp.float32),
    "scaled_stock": (ox.dynamic_loss_scale(ox.lazy(optax.adam(0.1))), jnp.float32),
    "coasting": (ox.dynamic_loss_scale(ox.sparse_momentum(0.1)), jnp.float32),
    "master_inside": (ox.dynamic_loss_scale(ox.lazy(ox.master_weights(ADAMW))), jnp.float16),
    "master_outside": (ox.dynamic_loss_scale(ox.master_weights(ox.lazy(ADAMW))), jnp.float16),
    "deferred": (ox.dynamic_loss_scale(ox.deferred_momentum(0.1, l2_decay=0.1)), jnp.float32),
    "24_bits": (ox.skip_nonfinite(ox.master_weights(ox.lazy(INT8), bits=24)), jnp.float16),
    "24_bits_inside": (ox.lazy(ox.master_weights(INT8, bits=24)), jnp.float16),
    "stochastic": (ox.skip_nonfinite(ox.stochastic_rounding(ox.lazy(INT8))), jnp.float16),
    "average": (ox.skip_nonfinite(ox.average_weights(ox.lazy(ox.adam()), 0.999)), jnp.float32),
    "average_inside": (ox.master_weights(ox.average_weights(ox.lazy(ox.adam()), 0.9)), jnp.float16),
    "average_outside": (
        ox.average_weights(ox.master_weights(ox.lazy(ox.adam())), 0.9),
        jnp.float16,
    ),
    "int8_adagrad": (ox.adagrad(0.1, state_dtype=jnp.int8), jnp.float32),
    "bfloat16": (ox.lazy(ox.master_weights(ADAMW)), jnp.bfloat16),
    "bfloat16_state": (ox.lazy(ox.adam(state_dtype=jnp.bfloat16)), jnp.float32),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * ("bfloat16" in x)) for x in SPARSE]
)
@pytest.mark.slow
def test_sparse_steps_have_no_table_sized_temporary_or_pass(name, request):
    if "bfloat16" in name:
        h.need_bfloat16_rows_in_place(request)
    tx, dtype = SPARSE[name]
    table = jax.ShapeDtypeStruct((ROWS, WIDTH), dtype)
    grads = ox.IndexedSlices(jnp.arange(4096), jnp.ones((4096, WIDTH), dtype), table.shape)
    program = h.compiled(h.stepper(tx), table, jax.eval_shape(tx.init, table), grads)
    assert h.temporaries(program) < 0.05 * 4 * ROWS * WIDTH
    assert bool(passes_over_the_table(program)) == (name == "coasting")


@pytest.mark.parametrize(
    ("tx", "dtype", "compute"),
    [
        (ox.lazy(ox.adam()), jnp.float32, None),
        (ox.adagrad(0.1), jnp.float32, None),
        (
            ox.dynamic_loss_scale(ox.master_weights(ox.adagrad(0.1, row_wise=True))),
            jnp.float16,
            None,
        ),
        (ox.lazy(ox.adam()), jnp.float32, jnp.bfloat16),
        (ox.deferred_momentum(0.1, l2_decay=0.1), jnp.float32, None),
        (ox.skip_nonfinite(ox.deferred_adam(weight_decay=0.1)), jnp.float32, None),
        (ox.dynamic_loss_scale(ox.master_weights(ox.deferred_momentum(0.1))), jnp.float16, None),
    ],
)
def test_a_whole_sparse_train_step_has_neither(tx, dtype, compute):
    embed = nn.Embed(ROWS, WIDTH, compute)

    @jax.checkpoint
    def loss(params, ids):
        return jnp.tanh(embed.apply({"params": params}, ids)).sum()

    def step(params, state, ids):
        params, state = ox.catch_up(params, state, {"embedding": ids})
        scaled = ox.sparse_value_and_grad(lambda p: ox.scale_loss(loss(p, ids), state), "embedding")
        return h.stepper(tx)(params, state, scaled(params)[1])

    params = {"embedding": jax.ShapeDtypeStruct((ROWS, WIDTH), dtype)}
    program = h.compiled(step, params, jax.eval_shape(tx.init, params), jnp.arange(4096))
    assert h.temporaries(program) < 0.05 * 4 * ROWS * WIDTH
    assert not passes_over_the_table(program)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.usefixtures("native_kernels")
def test_neither_pass_of_a_bag_stores_every_row(sparse):
    tx, (bags, bag) = ox.adagrad(0.1, row_wise=True), (4096, 50)

    def loss(params, ids):
        return jnp.tanh(ox.embedding_bag(params["table"], ids, params["weights"])).sum()

    def step(params, state, ids):
        grad = ox.sparse_value_and_grad(loss, "table") if sparse else jax.value_and_grad(loss)
        return h.stepper(tx)(params, state, grad(params, ids)[1])

    shapes = {"table": (ROWS if sparse else 1000, WIDTH), "weights": (bags, bag)}
    params = {k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in shapes.items()}
    program = h.compiled(step, params, jax.eval_shape(tx.init, params), jnp.ones((bags, bag), int))
    assert h.temporaries(program) < 0.5 * 4 * bags * bag * WIDTH


def test_a_lookup_inside_scan_builds_no_table():
    def step(table, state, ids):
        def loss(table):
            cell = lambda hidden, i: (jnp.tanh(hidden + table[i]), None)  # noqa: E731
            return jax.lax.scan(cell, jnp.zeros((64, WIDTH)), ids)[0].sum()

        return h.stepper(tx)(table, state, ox.sparse_value_and_grad(loss, True)(table)[1])

    tx, table = ox.lazy(ox.adam()), jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)
    program = h.compiled(step, table, jax.eval_shape(tx.init, table), jnp.ones((32, 64), int))
    assert h.temporaries(program) < 0.05 * 4 * ROWS * WIDTH
    assert not passes_over_the_table(program)


@pytest.mark.parametrize("optimizer", stacks.OPTIMIZERS)
@pytest.mark.parametrize("model", stacks.MODELS)
@pytest.mark.jaxprs
def test_a_step_on_a_stack_has_no_scratch_that_grows_with_its_tables(model, optimizer):
    look_up, _, shape = stacks.MODELS[model]
    tx = stacks.OPTIMIZERS[optimizer](stacked=True)
    rows = 64 * stacks.ROWS
    stack = jax.ShapeDtypeStruct([rows if n == stacks.ROWS else n for n in shape], jnp.float32)
    args = stack, jax.eval_shape(tx.init, stack), jnp.ones((stacks.TABLES, stacks.IDS), int)
    one_table = 4 * rows * stacks.WIDTH
    assert h.temporaries(h.compiled(stacks.train_step(tx, look_up), *args)) < one_table / 4


@pytest.mark.parametrize("shapes", [TREES["matrices"], [(10_000, 10_000)]])
def test_pruning_needs_a_hundredth_of_the_weights(shapes):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    program = h.compiled(ox.prune(optax.identity(), 50).init, params, donate=())
    assert h.temporaries(program) <= 0.01 * 4 * sum(map(math.prod, shapes))


@pytest.mark.parametrize("percentile", [50, optax.linear_schedule(0, 50, 1000)])
def test_pruning_keeps_the_step_small(percentile):
    tx = ox.prune(ADAMW, percentile)
    assert share(tx, TREES["matrices"], jnp.float32) < 0.05


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_cpu_tricks_stay_on_the_cpu(platform):
    dense = [jax.ShapeDtypeStruct((512, 512), t) for t in (jnp.float16, jnp.bfloat16)]
    tx = ox.skip_nonfinite(ox.lamb(state_dtype=jnp.bfloat16))
    step = jax.export.export(jax.jit(h.stepper(tx)), platforms=[platform])
    module = step(dense, jax.eval_shape(tx.init, dense), dense).mlir_module()
    plain_divides = 1  # In Adam's direction, which the two leaves share.
    divides = len(re.findall(r"stablehlo.divide.*tensor<512x512xf32>", module))
    used = {
        "blocks": "x32x8x" in module,
        "barrier": "optimization_barrier" in module,
        "turns": divides > plain_divides,
    }
    assert used == dict.fromkeys(used, platform == "cpu")
