"""The rules against optax, and against float64 NumPy where optax differs."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

MASK = {"bias": False, "kernel": True, "table": True}
SAME_AS_OPTAX = {
    "adam": (ox.adam(0.1), optax.adam(0.1)),
    "adamw": (
        ox.adam(0.1, weight_decay=0.1, mask=MASK),
        optax.adamw(0.1, weight_decay=0.1, mask=MASK),
    ),
    "adamax": (ox.adamax(0.1, eps=0.1, eps_placement="gradient"), optax.adamax(0.1, eps=0.1)),
    "radam": (ox.radam(0.1, b2=0.9, eps=0.0), optax.radam(0.1, b2=0.9, eps=0.0)),
    "lamb": (ox.lamb(0.1, weight_decay=0.1), optax.lamb(0.1, weight_decay=0.1)),
    "sgd": (ox.sgd(0.1), optax.sgd(0.1)),
    "momentum": (ox.sgd(0.1, 0.9), optax.sgd(0.1, 0.9)),
    "nesterov": (ox.sgd(0.1, 0.9, nesterov=True), optax.sgd(0.1, 0.9, nesterov=True)),
    "trust_ratio": (ox.scale_by_trust_ratio(), optax.scale_by_trust_ratio()),
    "global_norm": (ox.clip_by_global_norm(10.0), optax.clip_by_global_norm(10.0)),
    "value": (ox.clip_by_value(-0.5, 0.5), optax.clip(0.5)),
}


@pytest.mark.parametrize("name", SAME_AS_OPTAX)
def test_agrees_with_optax(name, x64):
    params, grads = h.tree(0, float), h.gradients(12, float)
    ours, theirs = (h.run(tx, params, grads)[0] for tx in SAME_AS_OPTAX[name])
    h.assert_close(ours, theirs, 1e-10, 1e-10)


def test_complex_weights_agree_with_optax():
    def to_complex(tree):
        return jax.tree.map(lambda x: x + 1j * x[::-1], tree)

    params, grads = to_complex(h.tree()), to_complex(h.gradients(3))
    ours, theirs = (h.run(tx, params, grads)[0] for tx in SAME_AS_OPTAX["lamb"])
    np.testing.assert_allclose(ours["kernel"], theirs["kernel"], atol=1e-5)


def numpy_direction(rule, correct, grads, b1=0.8, b2=0.9, eps=0.1):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m = b1 * m + (1 - b1) * g
        c1, c2 = (1 - b1**t, 1 - b2**t) if correct else (1, 1)
        if rule == "moment":
            denominator = v = np.maximum(b2 * v + eps, abs(g))
        elif rule == "denominator":
            v = np.maximum(b2 * v, abs(g))
            denominator = v + eps
        else:
            v = b2 * v + (1 - b2) * g * g
            denominator = np.sqrt(v / c2) + eps
        if rule == "radam":
            limit = 2 / (1 - b2) - 1
            rho = limit - 2 * t * b2**t / c2
            r2 = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
            denominator = (np.sqrt(v) + eps) / np.sqrt(r2 * c2) if rho > 5 else 1
        yield m / c1 / denominator


@pytest.mark.parametrize(
    ("rule", "correct"),
    [(r, c) for r in ("adam", "moment", "denominator") for c in (True, False)] + [("radam", True)],
)
def test_agrees_with_numpy(rule, correct):
    if rule == "radam":
        tx = ox.scale_by_radam(0.8, 0.9, 0.1)
    elif rule == "adam":
        tx = ox.scale_by_adam(0.8, 0.9, 0.1, bias_correction=correct)
    else:
        tx = ox.scale_by_adamax(0.8, 0.9, 0.1, eps_placement=rule, bias_correction=correct)
    grads = np.random.default_rng(0).normal(size=(20, 5))
    end, _ = h.run(tx, jnp.zeros(5), grads)
    h.assert_close(end, sum(numpy_direction(rule, correct, grads)), atol=1e-5)


@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999, 0.999999])
def test_radam_rectifies_from_step_six_and_accurately(b2):
    tx, g = ox.scale_by_radam(0.0, b2, 0.0), jnp.ones(())
    for t in [1, 2, 3, 4, 5, 6, 7, 100, 2001, 10**5, 10**9]:
        state = tx.init(g)._replace(count=jnp.int32(t - 1), nu=g)
        b = Decimal(b2)
        limit = 2 / (1 - b) - 1
        rho = limit - 2 * t * b**t / (1 - b**t)
        r2 = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        h.assert_close(tx.update(g, state)[0], (r2 * (1 - b**t)).sqrt() if t > 5 else 1, atol=0)


def test_the_trust_ratio_is_capped_masked_and_reported():
    tx = ox.scale_by_trust_ratio(max_weight_norm=2.0, mask="a|zero")
    params = {"a": jnp.array([3.0, 4.0]), "b": jnp.ones(2), "zero": jnp.zeros(2)}
    grads = dict.fromkeys(params, jnp.array([0.0, 0.5]))
    updates, state = tx.update(grads, tx.init(params), params)
    h.assert_close(updates, {**grads, "a": np.array([0, 2])})
    assert ox.trust_ratios(state) == {"a": 4, "zero": 1}


def test_a_leaf_outside_the_clip_mask_is_not_clipped_and_counts_only_in_the_logged_norm():
    tx, grads = ox.clip_by_global_norm(1.0, mask="a"), {"a": 4.0, "b": 3.0}
    updates, state = tx.update(grads, tx.init(grads))
    assert (updates, ox.metrics(state)) == ({"a": 1, "b": 3}, {"grad_norm": 5})


@pytest.mark.parametrize(
    "tx",
    [
        ox.clip_by_global_norm(1.0),
        ox.clip_by_norm(1.0),
        ox.clip_by_value(-0.1, 0.2),
        ox.dynamic_loss_scale(ox.sgd(0.1)),
    ],
)
def test_a_sparse_leaf_stays_sparse(tx):
    (grads,) = h.sparse_gradients(1)
    updates, _ = tx.update(grads, tx.init(h.tree()))
    assert h.is_sparse(updates["table"])
    h.assert_close(h.densify(updates), tx.update(h.densify(grads), tx.init(h.tree()))[0])


def test_a_clamp_that_excludes_zero_reaches_idle_rows():
    tx, g = ox.clip_by_value(1.0, 2.0), ox.IndexedSlices([0], [5.0], (2,))
    assert tx.update(g, tx.init(jnp.ones(2)))[0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("decay", "theirs"),
    [
        ("linear", optax.linear_schedule(2.0, 0.5, 15)),
        ("cosine", optax.cosine_decay_schedule(2.0, 15, 0.25)),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup_steps": 5}, {"warmup_fraction": 0.25}])
def test_schedules_agree_with_optax(decay, theirs, warmup):
    ours = ox.warmup_schedule(2.0, 20, decay=decay, end=0.5, **warmup)
    joined = optax.join_schedules([optax.linear_schedule(0.0, 2.0, 5), theirs], [5])
    h.assert_close(ours(jnp.arange(30)), joined(jnp.arange(30)))


@pytest.mark.parametrize("decay", ["linear", "cosine", "constant"])
def test_zero_warmup_starts_at_the_peak(decay):
    schedule = ox.warmup_schedule(2.0, 10, warmup_steps=0, decay=decay)
    assert (schedule(0), schedule(10**9)) == (2, 2 if decay == "constant" else 0)
