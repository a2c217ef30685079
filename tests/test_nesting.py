"""Wrappers in any order give the right answer or raise."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import example, given, settings
from hypothesis import strategies as st

import optaxx as ox
from tests import helpers as h

WRAPPERS = {
    "scale": lambda tx: ox.dynamic_loss_scale(tx, init_scale=4, growth_interval=2),
    "skip": ox.skip_nonfinite,
    "master": ox.master_weights,
    "lookahead": lambda tx: ox.lookahead(tx, period=2, alpha=0.3),
    "prune": lambda tx: ox.prune(tx, 30),
    "groups": lambda tx: ox.param_groups(lambda: tx, [{"mask": "bias", "frozen": True}]),
    "lazy": ox.lazy,
}
RULES = {
    "momentum": ox.sgd(0.05, 0.9),
    "stock": ox.lazy(optax.sgd(0.05, 0.9)),
    "deferred": ox.deferred_momentum(0.05),
}
STEPS, OVERFLOW = 6, 2


def reference(names, lazy, weights, grads):
    w = {k: np.asarray(x, float) for k, x in weights.items()}
    keep = dict.fromkeys(w, 1.0)
    if "prune" in names:
        limit = np.percentile(abs(np.concatenate([w["kernel"], w["table"]])), 30)
        keep |= {k: abs(w[k]) >= limit for k in ("kernel", "table")}
    for k in w.keys() - ({"bias"} if "groups" in names else set()):
        w[k] = slow = w[k] * keep[k]
        velocity = 0
        for t, g in enumerate(grads, 1):
            g = np.asarray(g[k], float)
            moves = g.any(axis=1, keepdims=True) if lazy and k == "table" else True
            velocity = np.where(moves, 0.9 * velocity + g, velocity)
            w[k] = (w[k] - 0.05 * velocity * moves) * keep[k]
            if "lookahead" in names and t % 2 == 0:
                w[k] = slow = slow + 0.3 * (w[k] - slow)
    return w


def must_work(names, rule):
    """Whether the order is the documented one, less any wrappers."""
    documented = list(names) == [name for name in WRAPPERS if name in names]
    return documented and not (rule == "deferred" and {"lookahead", "prune", "lazy"} & {*names})


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, unique=True), st.sampled_from(list(RULES))
)
@example(list(WRAPPERS), "momentum")
@example(list(WRAPPERS), "stock")
@example(["lazy", "lookahead"], "momentum")
@example(["scale", "master", "groups"], "deferred")
def test_any_order_is_right_or_raises(names, rule):
    tx = RULES[rule]
    for name in reversed(names):
        tx = WRAPPERS[name](tx)
    half = "master" in names
    start, grads = h.tree(0, np.float16 if half else np.float32), h.sparse_gradients(STEPS)
    calls = list(grads)
    if {"scale", "skip"} & {*names}:
        calls.insert(OVERFLOW, {**grads[0], "kernel": grads[0]["kernel"] * jnp.inf})

    def step(carry, g):
        scale = ox.scale_loss(1.0, carry[1])
        return h.stepper(tx)(*carry, {k: x * scale for k, x in g.items()}), None

    @jax.jit
    def train(params):
        state = tx.init(params)
        carry = ox.apply_pruning(params, state), state
        return ox.catch_up(*jax.lax.scan(step, carry, h.stack(calls))[0])[0]

    try:
        end = train(start)
    except ValueError as error:
        assert not must_work(names, rule)
        assert re.search("outside|outer|deferred_momentum|cannot slice", str(error))
        return
    # A float16 weight is off by its rounding, and by one more for each sync outside its copy.
    ulp = float(jnp.finfo(jnp.float16).eps)
    expected = reference(names, "lazy" in names or rule == "stock", start, h.densify(grads))
    h.assert_close(end, expected, *((2 * ulp, ulp) if half else ()))
