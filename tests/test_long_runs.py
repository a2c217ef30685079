"""Any legal nesting, on any run of odd batches, does what the model in `long_run` does.

`LONG_RUNS=500` tries that many nestings.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests import long_run as model

SHAPES = {"a": (2,), "b": (3, 2)}
PARTS = {  # Ours, and the model's.
    "norms": (ox.track_leaf_norms, model.Wrapper),
    "check": (ox.skip_nonfinite, model.SkipNonfinite),
    "scale": (
        lambda tx: ox.dynamic_loss_scale(tx, init_scale=4, growth_interval=3, max_scale=64),
        model.LossScale,
    ),
    "spikes": (lambda tx: ox.skip_spikes(tx, history=5, patience=2), model.SkipSpikes),
    "master": (ox.master_weights, model.Wrapper),
    "every 2": (lambda tx: ox.accumulate(tx, 2), lambda x: model.Accumulate(x, 2)),
    "every 3": (lambda tx: ox.accumulate(tx, 3), lambda x: model.Accumulate(x, 3)),
    "average": (lambda tx: ox.average_weights(tx, 0.75), model.Average),
}
SIZES = {
    "good": 1,
    "zero": 0,
    "small": 1e-3,
    "spike": 100,
    "huge": 1e25,
    "nan": np.nan,
    "inf": np.inf,
}


def draw_nesting(rng):
    """From the outside in. Any order of the middle parts is legal."""
    middle = [x for x in ("spikes", "spikes", "master") if rng.random() < 0.5]
    middle += rng.choice([[], ["every 2"], ["every 3"], ["every 3"]])
    rng.shuffle(middle)
    names = ["norms"] * (rng.random() < 0.2) + rng.choice([[], ["check"], ["scale"]]) + middle
    if rng.random() < 0.6:
        first = max((i + 1 for i, x in enumerate(names) if "every" in x or x == "norms"), default=0)
        last_scale = names.index("scale") + 1 if "scale" in names else 0
        names.insert(rng.randint(max(first, last_scale), len(names)), "average")
    return names


def is_guarded(names):
    outermost = next((x for x in names if x not in ("norms", "master", "average")), None)
    return outermost in ("check", "scale", "spikes")


def train(names, rng, events):
    tx, plain = ox.sgd(lambda t: 0.1 / (1 + t), 0.5, l2_decay=0.1), model.Momentum()
    average = None
    for name in reversed(names):
        tx, plain = PARTS[name][0](tx), PARTS[name][1](plain)
        average = plain if name == "average" else average

    @jax.jit
    def step(params, state, grads, weight, flush):
        updates, state = tx.update(grads, state, params, weight=weight, flush=flush)
        updates = {k: 0.0 if x is None else x for k, x in updates.items()}
        params = optax.apply_updates(params, updates)
        read = ox.averaged_weights if average else ox.get_master_weights
        return params, state, ox.get_master_weights(params, state), read(params, state)

    params = h.tree(0, jnp.bfloat16 if "master" in names else np.float32, SHAPES)
    fresh = state = tx.init(params)
    w, numbers = {k: np.array(x, float) for k, x in params.items()}, np.random.default_rng(0)
    for i in range(events):
        weight = rng.choice([1, 1, 1, 7, 0.25, 0, 0, -1, np.inf, np.nan])
        counted = weight if 0 < weight < np.inf else 0
        safe = is_guarded(names) or (plain.accumulates and not counted)
        kind = rng.choice(["good"] * 8 + [*SIZES][: None if safe else 4])
        size, flush = SIZES[kind] * plain.shown().get("loss_scale", 1), rng.random() < 0.15
        grads = {k: np.float32(size * numbers.uniform(0.5, 1.5, x)) for k, x in SHAPES.items()}
        if rng.random() < 0.3:
            grads["b"] = None
        if rng.random() < 0.1:
            saved = export_state(state, params, "optaxx")
            state = import_state(saved, fresh, params, "optaxx")

        params, state, precise, averaged = step(params, state, grads, np.float32(weight), flush)
        plain(w, model.mapped(np.float64, grads), counted, flush)
        print(i, kind, weight, flush, grads["b"] is None)  # Shown on failure.
        h.assert_close((precise, averaged), (w, (average and average.value) or w), 1e-4, 1e-4)
        seen, expected = ox.metrics(state), plain.shown()
        assert {k: seen[k].item() for k in expected} == expected


@pytest.mark.parametrize("seed", range(int(os.environ.get("LONG_RUNS", 12))))
def test_a_run_of_odd_batches_does_what_the_plain_model_does(seed):
    rng = random.Random(seed)
    print(names := draw_nesting(rng))
    train(names, rng, events=150)
