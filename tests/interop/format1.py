"""The runs behind `format1/`: states as format version 1 saved them.

Later releases must open those files, so never write them again. New states get a folder
of their own, from `write`.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization
from safetensors.numpy import save_file

import optaxx as ox
from tests import helpers as h
from tests.interop import runs

FOLDER = Path(__file__).parent / "format1"
PLATEAU, STOPPING = ox.scale_on_plateau(0, 0.5), ox.EarlyStopping(loss_patience=1)
GROUPS = [{"mask": "bias", "frozen": True}, {"mask": "table", "b1": 0.5}]
OPTIMIZERS = {
    "stack": runs.stack(),
    "groups": optax.chain(ox.lazy(ox.param_groups(ox.adamax, GROUPS, learning_rate=0.1)), PLATEAU),
    "radam": ox.prune(ox.radam(0.1), 25),
    "deferred": ox.skip_nonfinite(ox.deferred_momentum(0.1, l2_decay=0.1)),
    "popart": ox.recipes.popart("sgd", momentum=0.9, loss_scaling=2),
    "deberta": ox.recipes.deberta(20, learning_rate=0.1, fp16=True, loss_scale=1, lookahead_k=2),
}


def fresh():
    params = {
        name: h.tree(0, jnp.float16 if name == "stack" else np.float32) for name in OPTIMIZERS
    }
    states = {name: tx.init(params[name]) for name, tx in OPTIMIZERS.items()}
    return {"params": params, "states": states, "stopping": STOPPING.init()}


def advance(run, steps):
    params, states = dict(run["params"]), dict(run["states"])
    for name, tx in OPTIMIZERS.items():
        grads = h.sparse_gradients(8)[steps]
        grads = h.densify(grads) if name == "stack" else grads
        params[name], states[name] = h.run(tx, params[name], grads, states[name])
    states["groups"] = PLATEAU.report(states["groups"], 1.0)
    return {
        "params": params,
        "states": states,
        "stopping": STOPPING.update(run["stopping"], loss=1.0),
    }


def logged(state):
    """The metrics that were recorded, which had only the defaults' rate of several groups."""
    found = {key.removesuffix("/defaults"): x for key, x in ox.metrics(state).items()}
    return {key: x for key, x in found.items() if "/" not in key}


def resume(run):
    """The weights three steps later, and what the counters then say."""
    run = advance(run, slice(5, 8))
    out = {"reason": run["stopping"].reason}
    for name, state in run["states"].items():
        weights = optax.tree.get(state, "master") if name == "stack" else run["params"][name]
        out |= {f"{name}/{k}": x for k, x in (weights | logged(state)).items()}
    return {k: np.array(x) for k, x in out.items()}


def write(folder, run, resumed):
    """Saves a run in each of the four ways."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", run)
    save_file(ox.interop.export_state(run, None, "optaxx"), folder / "state.safetensors")
    (folder / "state.msgpack").write_bytes(serialization.to_bytes(run))
    (folder / "state.pickle").write_bytes(pickle.dumps(jax.device_get(run), 4))
    save_file(resumed, folder / "resumed.safetensors")
