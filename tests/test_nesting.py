"""Wrappers in any order give the right answer or raise."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.slow
MESH = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
WRAPPERS = {  # In the documented order, from the outside in.
    "train_only": lambda tx: ox.train_only(tx, "bias|kernel|table"),
    "replicated": ox.replicated,
    "shard": lambda tx: ox.shard_state(tx, MESH, "data"),
    "norms": ox.track_leaf_norms,
    "scale": lambda tx: ox.dynamic_loss_scale(tx, init_scale=4, growth_interval=2),
    "skip": ox.skip_nonfinite,
    "spikes": lambda tx: ox.skip_spikes(tx, factor=20, history=5),
    "master": ox.master_weights,
    "24 bits": lambda tx: ox.master_weights(tx, bits=24),
    "stochastic": ox.stochastic_rounding,
    "accumulate": lambda tx: ox.accumulate(tx, 2),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "average": lambda tx: ox.average_weights(tx, 0.5),
    "lookahead": lambda tx: ox.lookahead(tx, sync_period=2, slow_step_size=0.3),
    "prune": lambda tx: ox.prune(tx, 30),
    "named_chain": lambda tx: optax.named_chain(("z", ox.clip_by_value(-LIMIT, LIMIT)), ("a", tx)),
    "groups": lambda tx: ox.param_groups(lambda: tx, [{"mask": "bias", "frozen": True}]),
    "lazy": ox.lazy,
}
RULES = {
    "momentum": ox.sgd(0.05, 0.9),
    "stock": ox.lazy(optax.sgd(0.05, 0.9)),
    "deferred": ox.deferred_momentum(0.05),
}
STEPS, OVERFLOW, LIMIT = 6, 2, 1.5
WINDOWS, FROZEN = {"accumulate", "MultiSteps"}, {"groups": "bias", "train_only": "base"}


def reference(names, lazy, weights, grads):
    w = {k: np.asarray(x, float) for k, x in weights.items()}
    keep = dict.fromkeys(w, 1.0)
    if "prune" in names:
        limit = np.percentile(abs(np.concatenate([w["kernel"], w["table"]])), 30)
        keep |= {k: abs(w[k]) >= limit for k in ("kernel", "table")}
    average = {k: x * keep[k] for k, x in w.items()}
    for k in w.keys() - {FROZEN.get(name) for name in names}:
        w[k] = slow = w[k] * keep[k]
        velocity = 0
        for t, g in enumerate(grads, 1):
            g = np.asarray(g[k], float)
            g = g.clip(-LIMIT, LIMIT) if "named_chain" in names else g
            moves = g.any(axis=1, keepdims=True) if lazy and k == "table" else True
            velocity = np.where(moves, 0.9 * velocity + g, velocity)
            w[k] = (w[k] - 0.05 * velocity * moves) * keep[k]
            if "lookahead" in names and t % 2 == 0:
                w[k] = slow = slow + 0.3 * (w[k] - slow)
            average[k] = (average[k] + w[k]) / 2
    return (w, average) if "average" in names else (w,)


def must_work(names, rule):
    """Whether the order is the documented one, less any wrappers."""
    documented = list(names) == [name for name in WRAPPERS if name in names]
    documented &= not {*names} >= WINDOWS
    if rule == "deferred":
        return documented and not {"average", "lookahead", "prune", "lazy"} & {*names}
    is_lazy = rule == "stock" or "lazy" in names
    return documented and not (is_lazy and WINDOWS & {*names})  # A window makes gradients dense.


def draw(rng, swaps):
    """Some of the wrappers in the documented order, with this many pairs swapped."""
    while True:
        names, rule = [x for x in WRAPPERS if rng.random() < 0.5], rng.choice(list(RULES))
        if len(names) > 1 and must_work(names, rule):
            break
    for _ in range(swaps):
        i, j = rng.sample(range(len(names)), 2)
        names[i], names[j] = names[j], names[i]
    return names, rule


@pytest.mark.parametrize(
    ("names", "rule"),
    [
        ([name for name in WRAPPERS if name not in ("lazy", "MultiSteps")], "momentum"),
        ([name for name in WRAPPERS if name not in WINDOWS], "stock"),
        (["scale", "master", "groups"], "deferred"),
        *(draw(random.Random(seed), 0) for seed in range(15)),
    ],
    ids=str,
)
def test_the_documented_order_is_right(names, rule):
    assert compare(names, rule)


@pytest.mark.parametrize("seed", range(3))
def test_any_other_order_is_right_or_raises(seed):
    rng = random.Random(seed)
    drawn = [draw(rng, rng.randint(1, 3)) for _ in range(26)]
    others = [case for case in drawn if not must_work(*case)]
    assert sum(compare(*case) for case in others) >= 5


def compare(names, rule):
    """Checks a run against the reference. Returns False if the order was refused."""
    tx = RULES[rule]
    for name in reversed(names):
        tx = WRAPPERS[name](tx)
    half = bool({"master", "24 bits", "stochastic"} & {*names})
    start, grads = h.tree(0, np.float16 if half else np.float32), h.sparse_gradients(STEPS)
    start, *grads = ({**x, "base": -x["bias"]} for x in (start, *grads))
    calls = list(grads)
    for _ in WINDOWS & {*names}:  # Each gradient is given twice, and dense.
        calls = [g for g in h.densify(calls) for _ in range(2)]
    hide_spikes = {*WINDOWS, "named_chain"}
    if "spikes" in names and not hide_spikes & {*names[: names.index("spikes")]}:
        calls.insert(OVERFLOW, {**calls[0], "kernel": calls[0]["kernel"] * 100})
    if {"scale", "skip"} & {*names}:
        calls.insert(OVERFLOW, {**calls[0], "kernel": calls[0]["kernel"] * jnp.nan})

    def step(carry, g):
        scale = ox.scale_loss(1.0, carry[1])
        return h.stepper(tx)(*carry, {k: x * scale for k, x in g.items()}), None

    @jax.jit
    def train(params):
        state = tx.init(params)
        carry = ox.apply_pruning(params, state), state
        end = ox.catch_up(*jax.lax.scan(step, carry, h.stack(calls))[0])
        return (end[0], ox.averaged_weights(*end)) if "average" in names else (end[0],)

    try:
        end = train(start)
    except ValueError as error:
        assert re.search("outside|outer|deferred_momentum|only dense|another window", str(error)), (
            names
        )
        return False
    # A float16 weight is off by its rounding, and by one more for each sync outside its copy.
    # With no copy, it is rounded on every step.
    ulp = float(jnp.finfo(jnp.float16).eps) * (STEPS / 2 if "stochastic" in names else 1)
    lazy = "lazy" in names or rule == "stock"
    expected = reference(names, lazy, start, h.densify(grads))
    print(names, rule)  # Shown on failure.
    h.assert_close(end, expected, *((2 * ulp, ulp) if half else ()))
    return True
