"""The runs behind `format2/`: what format version 2 added. Never write those files again."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import optaxx as ox
from tests import helpers as h

FOLDER = Path(__file__).parent / "format2"
SHAPES = {"bias": (4,), "layers": (2, 128, 16)}
OPTIMIZERS = {
    "compact": ox.compact_state(optax.adam(0.1)),
    "muon": ox.muon(0.1, stacked="layers", state_dtype=jnp.int8),
    "deferred": ox.deferred_momentum(0.1),
}
TABLE = np.ones(5000, np.float32)


def fresh():
    params = {k: TABLE if k == "deferred" else h.tree(0, shapes=SHAPES) for k in OPTIMIZERS}
    return {"params": params, "states": {k: tx.init(params[k]) for k, tx in OPTIMIZERS.items()}}


def advance(run, steps):
    params, states = dict(run["params"]), dict(run["states"])
    for name, tx in OPTIMIZERS.items():
        sparse = [ox.IndexedSlices([i + 2050], [1.0], TABLE.shape) for i in steps]
        grads = sparse if name == "deferred" else [h.tree(i, shapes=SHAPES) for i in steps]
        params[name], states[name] = h.run(tx, params[name], grads, states[name])
    return {"params": params, "states": states}


def resume(run):
    """What the states stand for. No step is taken, since no release promises its noise."""
    params, states = run["params"], run["states"]
    out = {"table": ox.catch_up(params["deferred"], states["deferred"])[0]}
    for name in ("compact", "muon"):
        moments = ox.interop.export_state(states[name], params[name], "torch")
        out |= {f"{name}/{k}": x for k, x in moments.items()}
    return {k: np.array(x) for k, x in out.items()}
