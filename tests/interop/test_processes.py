import signal
import socket
import subprocess
import sys

import chex
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import optaxx as ox
from tests import helpers as h
from tests.interop import runs

pytestmark = pytest.mark.slow


def run_together(*commands):
    prefix = [sys.executable, "-m", "tests.interop.runs"]
    processes = [subprocess.Popen([*prefix, *map(str, c)], cwd=h.ROOT) for c in commands]
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    assert run_together(["killed", tmp_path]) == [-signal.SIGKILL]
    tx, start, grads = runs.stack(), h.tree(0, np.float16), runs.gradients()
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / "orbax", {"params": start, "state": tx.init(start)})
    flat = ox.interop.import_state(
        load_file(tmp_path / "state.safetensors"), tx.init(start), start, "optaxx"
    )
    assert (optax.tree.get(flat, "mini_step"), optax.tree.get(flat, "phase")) == (1, 1)
    expected = h.run(tx, start, grads)
    for state in (saved["state"], flat):
        chex.assert_trees_all_equal(
            h.run(tx, saved["params"], grads[runs.KILLED_AFTER :], state), expected
        )


def test_two_processes_skip_together_and_equal_one(tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("gloo listens on this host's name, which is not loopback")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert run_together(*(["distributed", tmp_path, address, rank] for rank in (0, 1))) == [0, 0]
    _, state = h.run(runs.stack(), h.tree(0, np.float16), runs.gradients())
    assert ox.metrics(state)["skipped_steps"] == 1
    whole = optax.tree.get(state, "master") | {
        name: runs.train_table(tx, *runs.table_and_ids())
        for name, tx in runs.TABLE_OPTIMIZERS.items()
    }
    for rank in (0, 1):
        halves = {k: np.split(x, 2)[rank] for k, x in whole.items()}
        with np.load(tmp_path / f"{rank}.npz") as result:
            h.assert_close(dict(result), {**halves, **ox.metrics(state)})
