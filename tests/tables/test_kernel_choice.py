"""When a native kernel is used, and when its twin is."""

import ctypes
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import optaxx as ox
from optaxx._tables.kernels import library
from tests import helpers as h

pytestmark = [pytest.mark.jaxprs, pytest.mark.usefixtures("native_kernels")]
TABLE = h.tree(0, shapes={"t": (300, 8)})["t"]
IDS = jnp.array([[1, 5, 1], [0, -1, 299], [5, 5, 7]])
ROW_WISE = ox.adagrad(0.1, row_wise=True)
GUARDED = ox.skip_nonfinite(optax.chain(ox.clip_by_global_norm(1.0), ROW_WISE))


def train_step(tx, look_up=ox.embedding_bag):
    def step(table, state, ids):
        grad = ox.sparse_value_and_grad(lambda t: jnp.sin(look_up(t, ids)).sum(), True)
        return h.stepper(tx)(table, state, grad(table)[1])

    return jax.jit(step)


def kernels_in(lowered):
    return sorted(re.findall(r'custom_call_target="optaxx_(\w+)"', lowered.compile().as_text()))


@pytest.mark.parametrize(
    ("tx", "look_up", "expected"),
    [
        (ROW_WISE, ox.embedding_bag, "add group pool put squares take"),
        (ROW_WISE, lambda table, ids: table[ids], "add group put squares take take"),
        (GUARDED, ox.embedding_bag, "add group pool put squares squares take"),
        (ox.lazy(ox.adam()), ox.embedding_bag, "add group pool pool put put take take"),
    ],
)
def test_a_step_groups_its_ids_once_and_stores_their_sums_only_if_it_must(tx, look_up, expected):
    assert kernels_in(train_step(tx, look_up).lower(TABLE, tx.init(TABLE), IDS)) == expected.split()


@pytest.mark.parametrize("platforms", [["cpu"], ["cuda"], ["cpu", "cuda"]])
def test_an_export_holds_no_kernel(platforms):
    step, args = train_step(GUARDED), (TABLE, GUARDED.init(TABLE), IDS)
    expected = step(*args)  # The same trace has been lowered with kernels.
    exported = jax.export.export(step, platforms=platforms)(*args)
    assert "@optaxx_" not in exported.mlir_module()
    if "cpu" in platforms:
        h.assert_close(exported.call(*args), expected)


def test_one_trace_is_lowered_by_its_target():
    traced = train_step(ROW_WISE).trace(TABLE, ROW_WISE.init(TABLE), IDS)
    assert "@optaxx_" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "@optaxx_" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_mapped_steps_equal_separate_ones():
    step, state = train_step(GUARDED), GUARDED.init(TABLE)
    batches = jnp.stack([IDS, IDS.T])
    mapped = jax.vmap(step, (None, None, 0))(TABLE, state, batches)
    h.assert_close(mapped, h.stack([step(TABLE, state, ids) for ids in batches]))


@pytest.mark.parametrize("lengths", [None, np.array([4, 0, 3])])
def test_derivatives_of_any_order_equal_finite_differences(lengths):
    ids = IDS if lengths is None else IDS.ravel()

    @jax.jit
    def pooled(table, weights):
        return jnp.sin(ox.embedding_bag(table, ids, weights, lengths=lengths))

    check_grads(pooled, (TABLE, jnp.full(ids.shape, 0.5)), order=2, atol=0.02, rtol=0.02, eps=0.01)


def test_making_slices_dense_can_be_transposed():
    def dense(values):
        return ox.IndexedSlices(IDS[0], values, TABLE.shape).to_dense()

    (rows,) = jax.linear_transpose(dense, jnp.ones((3, 8)))(TABLE)
    h.assert_close(rows, TABLE[IDS[0]])


def test_kernels_run_with_jit_disabled():
    with jax.disable_jit():
        h.assert_close(ox.embedding_bag(TABLE, IDS[:1]), TABLE[IDS[:1]].sum(1))


@pytest.mark.thorough
@pytest.mark.parametrize("look_up", [ox.embedding_bag, lambda table, ids: table[ids]])
@pytest.mark.parametrize("change", [lambda t: t.astype(jnp.bfloat16), lambda t: 2 * t])
def test_a_table_that_is_changed_before_the_lookup_is_not_computed_in_full(change, look_up):
    def loss(table):
        grad = ox.sparse_value_and_grad(lambda t: jnp.sin(look_up(t, IDS)).sum(), True)
        return grad(change(table))

    table = jax.ShapeDtypeStruct((100_000, 8), jnp.float32)
    assert h.temporaries(h.compiled(loss, table, donate=())) < table.shape[0]


@pytest.mark.parametrize("tx", [ROW_WISE, GUARDED, ox.dynamic_loss_scale(ox.sgd(0.1))])
@pytest.mark.parametrize("factor", [1.0, 0.0, 1e30, np.nan])
def test_sums_that_were_never_stored_equal_stored_ones(tx, factor):
    """A round trip through a pytree's leaves makes slices forget how they were summed."""

    @jax.jit
    def both(table, values):
        grad = ox.IndexedSlices(IDS, factor * values, table.shape)
        updates, _ = tx.update(grad, tx.init(table), table)
        return table + updates, table + jax.tree.map(lambda x: x, updates)

    np.testing.assert_allclose(*both(TABLE, TABLE[IDS]), rtol=1e-6, atol=1e-7)


def refuse(*_, **__):
    raise jax.errors.JaxRuntimeError("Unsupported API version.")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (library, "path", lambda: None, "were not built"),
        (library, "path", lambda: __file__, "cannot be loaded"),
        (library, "_source_checksum", lambda: 0, "built from other sources"),
        (jaxlib.version, "__version__", "0.9.12", "need jaxlib"),
        (jax.ffi, "register_ffi_target", refuse, "refuses the native kernels"),
    ],
)
def test_kernels_that_cannot_be_used_leave_the_twins_and_a_reason(
    owner, name, value, reason, monkeypatch
):
    args = TABLE, ROW_WISE.init(TABLE), IDS
    expected = train_step(ROW_WISE)(*args)
    monkeypatch.setattr(library, "why_unavailable", library.why_unavailable.__wrapped__)
    monkeypatch.setattr(owner, name, value)
    assert not kernels_in(train_step(ROW_WISE).lower(*args))
    h.assert_close(train_step(ROW_WISE)(*args), expected)
    last_line = ox.summary(ROW_WISE, TABLE, sparse=True).splitlines()[-1]
    assert re.match(f"Sparse steps use plain JAX.*{reason}", last_line)


def test_the_summary_says_that_the_kernels_are_in_use():
    assert ox.summary(ROW_WISE, TABLE, sparse=True).endswith("use the native kernels.")
    assert "kernels" not in ox.summary(ROW_WISE, TABLE)


def test_the_kernels_were_built_for_the_oldest_jaxlib_that_we_support():
    built_for = ctypes.c_char_p.in_dll(ctypes.CDLL(library.path()), "optaxx_jaxlib_version").value
    assert f'"jaxlib>={built_for.decode()}"' in (h.ROOT / "pyproject.toml").read_text()


@pytest.mark.slow
def test_an_import_registers_the_kernels_and_starts_no_back_end(tmp_path):
    start = (
        "import pickle, sys, jax, optaxx\n"
        "from jax.experimental import serialize_executable as se\n"
        "jax.config.update('jax_num_cpu_devices', 1)\n"  # This raises once a back end has started.
        "args = jax.numpy.ones((50, 8)), jax.numpy.array([[1, 2, 3]])\n"
    )
    save = (
        "step = jax.jit(optaxx.embedding_bag).lower(*args).compile()\n"
        "assert 'optaxx_pool' in step.as_text()\n"
        "open(sys.argv[1], 'wb').write(pickle.dumps(se.serialize(step)))"
    )
    load = "assert se.deserialize_and_load(*pickle.load(open(sys.argv[1], 'rb')))(*args).min() == 3"
    for code in save, load:
        subprocess.run([sys.executable, "-c", start + code, tmp_path / "step"], check=True)


@pytest.mark.slow
def test_the_kernels_need_no_name_that_jax_is_to_remove():
    code = (
        "from jax.interpreters import batching\n"
        "vars(batching).pop('primitive_batchers', None)\n"
        "vars(batching).pop('__getattr__', None)\n"
        "import jax, optaxx\n"
        "jax.vmap(optaxx.embedding_bag)(jax.numpy.ones((2, 5, 3)), jax.numpy.ones((2, 4, 2), int))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
