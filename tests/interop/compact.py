"""The runs behind `compact/`: the states that `format1/` lacks. Never write those files again."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import optaxx as ox
from tests import helpers as h
from tests.interop.format1 import logged
from tests.table import with_small_int8

FOLDER = Path(__file__).parent / "compact"
INT8 = with_small_int8(ox.adamw(0.1, weight_decay=lambda t: 0.1 / (1 + t), state_dtype=jnp.int8))
SPIKES = ox.skip_spikes(ox.accumulate(ox.master_weights(INT8, bits=24), 2), history=5)
LAYERS = [{"mask": "kernel", "lr_scale": np.linspace(0.5, 1, 8), "stacked": "kernel"}]
OPTIMIZERS = {
    "tuning": ox.train_only(ox.track_leaf_norms(SPIKES), "kernel|table"),
    "tables": ox.stochastic_rounding(ox.average_weights(ox.adagrad(0.1, row_wise=True), 0.9)),
    "deferred": ox.deferred_adam(0.1, weight_decay=0.1, mask="table"),
    "layers": ox.param_groups(ox.lamb, LAYERS, learning_rate=0.1),
}


def fresh():
    params = {k: h.tree(0, jnp.float16 if k == "tuning" else np.float32) for k in OPTIMIZERS}
    return {"params": params, "states": {k: tx.init(params[k]) for k, tx in OPTIMIZERS.items()}}


def advance(run, steps):
    params, states = dict(run["params"]), dict(run["states"])
    for name, tx in OPTIMIZERS.items():
        params[name], states[name] = h.run(
            tx, params[name], h.sparse_gradients(8)[steps], states[name]
        )
    return {"params": params, "states": states}


def resume(run):
    """The weights three steps later, and what the counters then say."""
    run, out = advance(run, slice(5, 8)), {}
    for name, state in run["states"].items():
        read = ox.averaged_weights if name == "tables" else ox.get_master_weights
        weights = read(*ox.catch_up(run["params"][name], state))
        out |= {f"{name}/{k}": x for k, x in (weights | logged(state)).items()}
    return {k: np.array(x) for k, x in out.items()}
