"""What XLA's GPU and TPU compilers make of our steps. `make test-accelerators` runs this file."""

import functools
import re
import sys

import pytest

if "benchmarks.accelerators" not in sys.modules:
    pytest.skip("needs the compilers: make test-accelerators", allow_module_level=True)

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxx as ox
from benchmarks import dense, stacks, transformer
from benchmarks.accelerators import counts, muon, peaks, pods, steps, targets
from benchmarks.accelerators.steps import ROWS
from benchmarks.accelerators.targets import GPU, HAS_TPU, TPU
from tests import helpers as h
from tests.table import TABLE

needs_tpu = pytest.mark.skipif(not HAS_TPU, reason="libtpu is absent: make test-accelerators")
TARGETS = GPU, pytest.param(TPU, marks=needs_tpu)
MODELS = {GPU: steps.ONE_LAYER, TPU: steps.MODEL}  # A GPU takes long to compile each leaf.
DENSE = {target: steps.dense_pairs(model) for target, model in MODELS.items()}
LAZY, DEFERRED = ox.lazy(ox.adam(weight_decay=0.1)), ox.deferred_momentum(0.1, l2_decay=0.1)
INT8 = ox.lazy(ox.adam(weight_decay=0.1, state_dtype=jnp.int8))


def is_table(array):
    return len(array.shape) > 1 and ROWS in array.shape


def table_writers(program):
    return [k for k in counts.kernels(program) if any(map(is_table, k.results))]


def assert_in_place(program, table_bytes, loops=0):
    """A narrow table's copy can fit on the chip, and so needs no scratch: look for it too."""
    assert counts.count(program).scratch < 0.1 * table_bytes
    writers = table_writers(program)
    assert writers
    assert all("scatter" in k.text.partition("=")[0] for k in writers), [
        k.text[:99] for k in writers
    ]
    assert sum(k.op == "while" for k in counts.kernels(program)) <= loops


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TABLE)
def test_every_transformation_compiles(name, target):
    tx = TABLE[name].make(0.1)
    params = h.tree(0, jnp.float32 if TABLE[name].follows_the_rate else jnp.bfloat16)
    args = params, jax.eval_shape(tx.init, params), h.sparse_gradients(1)[0]
    program = targets.compile_step(target, h.stepper(tx), *args)
    assert counts.count(program).kernels
    assert "callback" not in program.as_text()


@pytest.mark.parametrize("target", TARGETS)
def test_the_counts_of_a_known_step(target):
    """Plain gradient descent reads a weight and its gradient, and writes the weight."""
    got = counts.count(steps.dense_step(MODELS[target], optax.sgd(0.1))(target))
    assert got.bytes_moved == 12 * steps.size(MODELS[target])
    assert 0 < got.kernels <= len(MODELS[target])
    assert bool(got.cycles) == (target == TPU)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", steps.DENSE)
def test_no_dense_step_moves_more_bytes_than_optaxs(name, target):
    if name in dense.ANY_RULE and target == TPU:
        pytest.skip("compact_state has never been counted for a TPU")
    size = steps.size(MODELS[target])
    peer = "Clip + AdamW" if name in dense.COMPACT else name  # In float32.
    ours = counts.count(DENSE[target][name].ours(target))
    stock = counts.count(DENSE[target][peer].stock(target))
    more = round((ours.bytes_moved - stock.bytes_moved) / size, 2)
    if name in dense.ANY_RULE:
        # The gradient is read twice, which for Lion is as much as its one moment saves.
        assert ours.bytes_moved < (1.05 if "Lion" in name else 0.9) * stock.bytes_moved
        assert ours.scratch < 1.5 * size
        return
    if "DeBERTa" in name and target == GPU:
        # Optax's step overwrites the float16 weights unread. `apply_updates` has to read them.
        assert more == 2
    else:
        assert more <= 0
    if "int8" in name:
        assert ours.bytes_moved < 18.5 * size
        assert ours.cycles <= stock.cycles
    assert ours.scratch < 0.25 * size


def test_on_a_gpu_muon_takes_one_step_at_a_time_as_optax_does():
    (ours, moved, _), (stock, stock_moved, _) = muon.measure()
    by_hand = 5 * sum(4 * a * b * min(a, b) + 2 * min(a, b) ** 3 for a, b in muon.MATRICES)
    assert ours == stock == by_hand / 1e9
    assert moved < 1.05 * stock_moved


@pytest.mark.parametrize("width", [16, 32, 64, 96, 128, 192, 300])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tx", [LAZY, DEFERRED], ids=["lazy", "deferred"])
@needs_tpu
def test_a_tpu_never_copies_a_table(tx, dtype, width):
    program = steps.table_step(tx, width, dtype)(TPU)
    assert_in_place(program, ROWS * width * jnp.dtype(dtype).itemsize)


@needs_tpu
def test_without_layouts_a_tpu_copies_tables_unless_their_width_is_a_multiple_of_128():
    assert_in_place(steps.table_step(LAZY, 128, layouts=False)(TPU), ROWS * 128 * 4)
    assert "copy" in {k.op for k in table_writers(steps.table_step(LAZY, 64, layouts=False)(TPU))}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (ox.lazy(optax.adamw(0.1)), "float32"),
        (ox.lazy(ox.adam(state_dtype="bfloat16")), "float32"),
        (ox.dynamic_loss_scale(ox.master_weights(LAZY)), "bfloat16"),
        (ox.dynamic_loss_scale(ox.lazy(ox.master_weights(ox.adam()))), "bfloat16"),
        (ox.dynamic_loss_scale(ox.master_weights(DEFERRED)), "bfloat16"),
        (ox.master_weights(ox.prune(LAZY, 50)), "bfloat16"),
        (ox.skip_nonfinite(ox.master_weights(INT8, bits=24)), "bfloat16"),
        (ox.stochastic_rounding(INT8), "bfloat16"),
        (ox.deferred_adam(weight_decay=0.1), "float32"),
        (ox.average_weights(ox.master_weights(LAZY), 0.999), "bfloat16"),
        (ox.average_weights(ox.lazy(ox.adam()), 0.999), "float32"),
        (ox.sgd(0.1), "float32"),
        (ox.adagrad(0.1), "float32"),
        (ox.dynamic_loss_scale(ox.master_weights(ox.adagrad(0.1, row_wise=True))), "bfloat16"),
    ],
)
def test_no_sparse_chain_copies_a_table(tx, dtype, target):
    assert_in_place(steps.table_step(tx, 32, dtype)(target), ROWS * 32 * 4)


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, i: jnp.take(t, i, axis=0),
        lambda t, i: jnp.take(t.astype(jnp.bfloat16), i, axis=0),  # As Flax's Embed does.
        lambda t, i: jax.vmap(lambda j: t[j])(i),  # As Equinox's Embedding does.
        lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i.reshape(-1, 8)]))(t).sum(1),
    ],
)
@needs_tpu
def test_no_kind_of_lookup_copies_a_table_on_a_tpu(look_up, width):
    assert_in_place(steps.table_step(LAZY, width, look_up=look_up)(TPU), ROWS * width * 4)


@pytest.mark.parametrize("width", [32, 64])
@needs_tpu
def test_a_table_that_is_split_over_chips_is_not_copied(width):
    mesh = jax.sharding.Mesh(np.array(targets.devices(TPU)), "chips")
    by_row, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("chips"), jax.P()))

    def step(params, state, ids):
        grads = ox.sparse_value_and_grad(lambda p: jnp.tanh(p["table"][ids]).sum(), "table")(params)
        return h.stepper(LAZY)(params, state, grads[1])

    params = {"table": jax.ShapeDtypeStruct((4 * ROWS, width), "float32")}
    carry = jax.tree.map(
        lambda x: x.update(sharding=by_row if x.ndim == 2 else whole),
        (params, jax.eval_shape(LAZY.init, params)),
    )
    layouts = ox.table_layouts(carry, "table")
    step = jax.jit(
        step, donate_argnums=(0, 1), in_shardings=(*layouts, None), out_shardings=layouts
    )
    program = step.lower(*carry, jax.ShapeDtypeStruct((4096,), "int32", sharding=by_row)).compile()
    assert_in_place(program, ROWS * width * 4, loops=1)  # Over the rounds, not the rows.


@pytest.mark.parametrize(("name", "chips"), [("Lazy Adam", 256), ("Row-wise Adagrad", 16)])
@needs_tpu
def test_a_chips_memory_does_not_grow_with_the_pod(name, chips):
    program = pods.compile_step(pods.CHAINS[name], chips)
    assert counts.count(program).scratch < 20 * pods.LOCAL_BATCH
    assert pods.largest_temporary(program) <= 2 * pods.LOCAL_BATCH
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("target", TARGETS)
def test_a_step_on_bags_copies_no_table(target):
    program = steps.SPARSE["Row-wise Adagrad, bags of 20"].ours(target)
    assert all("scatter" in k.text.partition("=")[0] for k in table_writers(program))
    assert counts.count(program).scratch < 0.25 * ROWS * 64 * 4


@functools.cache
def sparse_step(name, target):
    return steps.table_step({"lazy": LAZY, "deferred": DEFERRED}[name])(target)


@pytest.mark.parametrize("name", ["lazy", "deferred"])
def test_scatters_say_that_their_ids_are_sorted_and_unique(name):
    text = sparse_step(name, GPU).as_text()
    scatters = re.findall(r"= \w+\[(\d+)\S* scatter\((.*)", text)
    assert sum(int(rows) == ROWS for rows, _ in scatters) >= 3
    for rows, rest in scatters:
        assert "indices_are_sorted=true" in rest
        assert "unique_indices=true" in rest or int(rows) != ROWS


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "most"), [("lazy", 30), ("deferred", 80)])
def test_a_sparse_step_is_few_kernels(name, most, target):
    program = sparse_step(name, target)
    assert counts.count(program).kernels <= most
    assert "searchsorted" not in program.as_text()


@pytest.mark.parametrize("name", peaks.RULES)
def test_a_step_in_the_backward_pass_of_7_billion_weights_peaks_below_36_gb(name):
    assert peaks.peak(peaks.in_backward(peaks.RULES[name]())) < 36


def test_with_its_state_on_the_host_it_peaks_below_21_gb():
    assert peaks.peak(peaks.in_backward(peaks.int8_adamw(), on_host=True)) < 21


def test_a_clip_costs_layers_in_a_list_no_memory():
    def peak(build, tx):
        shapes = peaks.LARGE._replace(layers=4, vocabulary=1024).listed_shapes(jnp.bfloat16)
        batch = jax.ShapeDtypeStruct((1, 257), jnp.int32)
        return peaks.peak(peaks.memory_of(build, tx, shapes, batch=batch))

    rule = ox.sgd(0.1, 0.9, state_dtype=jnp.bfloat16)
    plain = peak(ox.train_step, rule)
    assert peak(ox.step_in_backward, transformer.clipped(rule)) < 1.05 * plain
    assert peak(ox.train_step, transformer.clipped(rule)) > 1.15 * plain


@pytest.mark.parametrize("name", ["unroll=3", "the weights' norm", "one layer"])
def test_no_other_read_of_a_stack_makes_a_gpu_copy_it(name):
    from tests.steps.test_backward_costs import BY_LAYER, MODELS, STACK, X

    params = {"layers": STACK}
    step = ox.step_in_backward(lambda p, x: MODELS[name](p["layers"], x), BY_LAYER, has_aux=True)

    def with_results(params, state, x):
        params, state, results, _ = step(params, state, x)
        return params, (state, results)

    state = jax.eval_shape(BY_LAYER.init, params)
    program = targets.compile_step(targets.GPU, with_results, params, state, X)
    copies = re.findall(r"f32\[80,128,128\]\S* copy\(", program.as_text())
    assert not copies and program.memory_analysis().temp_size_in_bytes < 4 * STACK.size


@pytest.mark.parametrize("model", stacks.MODELS)
def test_a_gpu_steps_a_stack_in_the_scratch_of_its_flat_table(model):
    on_stack, on_flat_table, shape = stacks.MODELS[model]
    ids = jax.ShapeDtypeStruct((stacks.TABLES, stacks.IDS), "int32")
    tx = stacks.OPTIMIZERS["Lazy Adam"]()

    def scratch(look_up, shape):
        weights = jax.ShapeDtypeStruct(shape, "float32")
        args = weights, jax.eval_shape(tx.init, weights), ids
        step = stacks.train_step(tx, look_up)
        return counts.count(targets.compile_step(GPU, lambda *x: step(*x)[:2], *args)).scratch

    flat_shape = stacks.TABLES * stacks.ROWS, stacks.WIDTH
    assert scratch(on_stack, shape) < 1.2 * scratch(on_flat_table, flat_shape)


@pytest.mark.parametrize(
    ("tx", "most"),
    [
        (ox.sparse_momentum(0.1), 4.4),
        (ox.sparse_momentum(0.1, nesterov=True, l2_decay=1e-4), 4.4),
        (ox.adamax(0.1), 6.4),
    ],
    ids=["momentum", "nesterov and decay", "adamax"],
)
def test_a_dense_rule_moves_no_table_for_a_sparse_gradient(tx, most):
    table = jax.ShapeDtypeStruct((ROWS, 64), "float32")

    def step(table, state, batch):
        return h.stepper(tx)(table, state, ox.IndexedSlices(*batch, table.shape))

    batch = jax.ShapeDtypeStruct((4096,), "int32"), jax.ShapeDtypeStruct((4096, 64), "float32")
    program = targets.compile_step(GPU, step, table, jax.eval_shape(tx.init, table), batch)
    print(tables_moved := counts.count(program).bytes_moved / (4 * table.size))
    assert tables_moved < most
