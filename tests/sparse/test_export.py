"""`jax.export` with symbolic sizes, which is how models are served."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.jaxprs
TABLE = h.tree()["table"]
IDS = jnp.array([[1, 5, 1], [0, -1, 15], [-1, -1, -99], [7, 7, 2]])


def exported(fn, args, shapes):
    return jax.export.export(jax.jit(fn))(*jax.export.symbolic_args_specs(args, shapes)).call


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_padded_bags_of_any_number_and_length_in_a_table_of_any_size(mode):
    def pool(table, ids, weights):
        return ox.embedding_bag(table, ids, weights, mode=mode)

    served = exported(pool, (TABLE, IDS, IDS / 2), ("rows, _", "bags, length", "bags, length"))
    for args in (TABLE, IDS, IDS / 2), (TABLE[:6], IDS[:1, :2], IDS[:1, :2] / 3):
        h.assert_close(served(*args), pool(*args))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_jagged_bags_of_any_number(mode):
    def pool(ids, lengths):
        return ox.embedding_bag(TABLE, ids, ids / 2, lengths=lengths, mode=mode)

    ids = IDS.ravel()
    served = exported(pool, (ids, jnp.array([2, 1])), ("count", "bags"))
    for args in (ids, jnp.array([5, 0, 4])), (ids[:3], jnp.array([3])):
        h.assert_close(served(*args), pool(*args))


@pytest.mark.parametrize(
    "tx",
    [
        ox.adagrad(0.1),
        ox.skip_nonfinite(ox.adagrad(0.1, row_wise=True)),
        ox.lazy(ox.adam(0.1)),
        ox.deferred_adam(0.1),
    ],
    ids=["adagrad", "row-wise", "lazy", "deferred"],
)
@pytest.mark.parametrize(
    "look_up", [lambda t, ids: t[ids % 16], ox.embedding_bag], ids=["ids", "bags"]
)
def test_a_sparse_train_step_on_a_batch_of_any_size(tx, look_up):
    def step(ids):
        grad = ox.sparse_value_and_grad(lambda table: jnp.sin(look_up(table, ids)).sum(), True)
        return h.stepper(tx)(TABLE, tx.init(TABLE), grad(TABLE)[1])[0]

    served = exported(step, (IDS,), ("batch, _",))
    for ids in IDS[:1], jnp.tile(IDS, (3, 1)):
        h.assert_close(served(ids), jax.jit(step)(ids))


def test_a_table_of_symbolic_size_cannot_have_a_sparse_gradient():
    grad = ox.sparse_value_and_grad(lambda table: table[IDS % 4].sum(), True)
    with pytest.raises(ValueError, match="needs a static shape"):
        exported(grad, (TABLE,), ("rows, _",))


_PROGRAM = """
import hashlib, jax, jax.numpy as jnp, optax, optaxx
jax.config.update("jax_traceback_in_locations_limit", 0)
tx = optaxx.skip_nonfinite(optax.chain(optaxx.scale_by_adagrad(row_wise=True), optaxx.lamb()))
def step(w, ids):
    loss = lambda w: (optaxx.embedding_bag(w["t"], ids) @ w["k"]).sum()
    grads = optaxx.sparse_value_and_grad(loss, "t")(w)[1]
    return optax.apply_updates(w, tx.update(grads, tx.init(w), w)[0])
w = {"t": jnp.ones((600, 64), "float16"), "k": jnp.ones((64, 64), "float16")}
for platform in "cpu", "cuda", "tpu":
    module = jax.export.export(jax.jit(step), platforms=[platform])(w, jnp.ones((40, 6), int))
    print(hashlib.sha256(module.mlir_module().encode()).hexdigest())
"""


@pytest.mark.slow
def test_an_export_depends_on_its_target_and_not_on_the_hosts_devices(monkeypatch):
    hashes = []
    for devices in "12":
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", devices)
        hashes.append(subprocess.check_output([sys.executable, "-c", _PROGRAM]).split())
    assert hashes[0] == hashes[1]
    assert hashes[0][0] != hashes[0][1]
