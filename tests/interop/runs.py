"""Runs that need a process of their own: `python -m tests.interop.runs NAME ARGS...`."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file

import optaxx as ox
from tests import helpers as h

KILLED_AFTER = 10  # Nine good calls: in mid-accumulation, and in a lookahead period.
TABLE_OPTIMIZERS = {"adagrad": ox.adagrad(0.1, row_wise=True), "lazy": ox.lazy(ox.adam(0.1))}


def stack():
    rule = ox.lamb(ox.warmup_schedule(0.1, 20), state_dtype="bfloat16")
    pruned = ox.prune(rule, lambda count: 5.0 * count, period=2)
    inner = optax.MultiSteps(ox.lookahead(pruned, sync_period=3), 2)
    return ox.dynamic_loss_scale(ox.master_weights(inner), init_scale=2, growth_interval=4)


def gradients():
    grads = h.gradients(16, np.float16)
    grads[2]["kernel"] = grads[2]["kernel"].at[-1, 0].set(jnp.inf)
    return grads


def table_and_ids():
    """Two batches: one spread over the table, and one whose rows are all in its second half."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(low, 1024, (256, 2), np.int32) for low in (-1, 512)]
    return rng.normal(size=(1024, 3)).astype(np.float32), ids


def train_table(tx, table, batches):
    @jax.jit
    def step(table, state, ids):
        grad = ox.sparse_value_and_grad(lambda t: jnp.sin(ox.embedding_bag(t, ids)).sum(), True)
        return h.stepper(tx)(table, state, grad(table)[1])

    state = jax.jit(tx.init)(table)
    for ids in batches:
        table, state = jax.block_until_ready(step(table, state, ids))
    return table


def killed(folder):
    """Saves in both formats, takes another step, and dies with no warning."""
    import orbax.checkpoint as ocp

    steps = h.history(stack(), h.tree(0, np.float16), gradients()[: KILLED_AFTER + 1])
    params, state = steps[KILLED_AFTER - 1]
    save_file(ox.interop.export_state(state, params, "optaxx"), Path(folder, "state.safetensors"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "orbax"), {"params": params, "state": state})
    os.kill(os.getpid(), signal.SIGKILL)


def distributed(folder, address, rank):
    """One of two processes, each with half of every leaf. The overflow is in the second."""
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((2,), ("data",))

    def my_half(x):
        half = np.split(np.asarray(x), 2)[int(rank)]
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), half)

    params, grads = jax.tree.map(my_half, (h.tree(0, np.float16), gradients()))
    with jax.set_mesh(mesh):
        tx = stack()
        _, state = h.run(tx, params, grads, jax.jit(tx.init)(params))
        mine = {**optax.tree.get(state, "master"), **jax.jit(ox.metrics)(state)}
        table, ids = jax.tree.map(my_half, table_and_ids())
        for name, tx in TABLE_OPTIMIZERS.items():
            mine[name] = train_table(tx, table, ids)
    np.savez(Path(folder, rank), **{k: x.addressable_data(0) for k, x in mine.items()})
    jax.distributed.shutdown()


if __name__ == "__main__":
    {"killed": killed, "distributed": distributed}[sys.argv[1]](*sys.argv[2:])
