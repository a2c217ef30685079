import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._trees.paths import named
from optaxx.recipes import deberta
from tests import helpers as h
from tests import models

RECORDING, CASES = h.recording("deberta"), h.cases("deberta")


def assert_moments(state, case, dtype):
    for ours, theirs in (("mu", "m"), ("nu", "v")):
        if theirs in case["final_state"]:
            tolerance = case["tolerance"][dtype]["state"]
            h.assert_state(optax.tree.get(state, ours), case["final_state"][theirs], tolerance)
    if recorded := case["final_state"].get("slow"):
        synced = optax.tree.get(state, "phase") == 0
        slow = optax.tree.get(state, "master" if synced else "slow")
        h.assert_state(slow, recorded, case["tolerance"][dtype]["state"])
    assert ox.metrics(state)["step"] == case["final_state"]["step"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [name for name in CASES if "fp16" not in name])
def test_recorded_runs(name, dtype, x64):
    case = CASES[name]
    hyper = case["hyper"]
    if case["optimizer"] == "xadam":
        names = "learning_rate adam_beta1 adam_beta2 epsilon weight_decay with_radam opt_type"
        hyper = dict(zip(names.split(), hyper.values(), strict=True))
        hyper.update(total_steps=0, max_grad_norm=0, no_decay=False)
    steps = case["steps"][: hyper["total_steps"] or None]  # Past the end, the original wraps.
    grads = [
        h.arrays({k: g or np.zeros_like(case["params"][k]) for k, g in s["grads"].items()}, dtype)
        for s in steps
    ]
    state = h.replay(deberta(**hyper), {**case, "steps": steps}, dtype, grads)
    if len(steps) == len(case["steps"]):
        assert_moments(state, case, dtype)


@pytest.mark.parametrize("name", [name for name in CASES if "fp16" in name])
def test_recorded_float16_runs(name):
    case = CASES[name]
    tx, params = deberta(**case["hyper"]), h.arrays(case["params"], "float16")
    state, step = tx.init(params), jax.jit(h.stepper(tx))
    for recorded in case["steps"]:
        scale = ox.scale_loss(1.0, state)
        grads = optax.tree.scale(scale, h.arrays(recorded["grads"], "float32"))
        params, state = step(params, state, optax.tree.cast(grads, "float16"))
        seen, master = ox.metrics(state), optax.tree.get(state, "master")
        assert (not seen["skipped"]) == recorded["applied"]
        assert seen["loss_scale"] == recorded["next_loss_scale"]
        expected = h.arrays(recorded["master"], "float32")
        h.assert_close(master, expected, 0, case["tolerance"]["float32"]["params"])
        h.assert_close(params, optax.tree.cast(master, "float16"), 0, 0)
    assert_moments(state, case, "float32")


def rates(tx, counts):
    """The size of the update at each step count, for a rule that has been made trivial."""
    w = jnp.zeros(())

    def rate(count):
        return -tx.update(w + 1, optax.tree.set(tx.init(w), count=count), w)[0]

    return jax.jit(jax.vmap(rate))(jnp.array(counts, jnp.int32))


TRIVIAL = {"learning_rate": 1, "adam_beta1": 0, "adam_beta2": 0, "epsilon": 0}


@pytest.mark.parametrize("case", RECORDING["schedules"], ids=lambda case: case["name"])
def test_schedules_follow_the_original_and_then_hold(case, x64):
    total, values = case["total"], case["values"]
    make = functools.partial(
        deberta, total, lr_schedule=case["name"], warmup_proportion=case["warmup"], **TRIVIAL
    )
    if case["ends"] and case["name"] in ("warmup_cosine", "warmup_constant"):
        with pytest.raises(ValueError, match="would have no effect"):
            make(lr_schedule_ends=case["ends"])
        tx = make()
    else:
        tx = make(lr_schedule_ends=case["ends"])
    expected = values[:total] + [values[total - 1]] * 2
    h.assert_close(rates(tx, [*range(total + 1), 10**9]), np.array(expected), 0, 1e-12)


@pytest.mark.parametrize("b2", [0.0, 0.98, 0.999])
def test_radam_does_not_crash_late(b2):
    tx = deberta(0, with_radam=True, opt_type="admax", **{**TRIVIAL, "adam_beta2": b2})
    h.assert_close(rates(tx, [35_134, 709_428, 2**31 - 1]), float(b2 > 0))


@pytest.mark.parametrize("case", RECORDING["loss_scaler"], ids=lambda case: case["name"])
def test_the_scalers_timing(case):
    tx = deberta(9, fp16=True, loss_scale=case["init_scale"], scale_steps=case["scale_steps"])
    steps = h.history(tx, jnp.ones(()), [1.0 if ok else np.inf for ok in case["finite"]])
    assert [ox.metrics(state)["loss_scale"] for _, state in steps] == case["scale_after"]


def decayed(params, **flags):
    tx = deberta(0, learning_rate=1, **flags)
    ones = optax.tree.ones_like(params)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), ones)
    return {name for name, x in named(updates).items() if x.any()}


def test_what_decays():
    recorded = RECORDING["decayed_by_name"]
    params = dict.fromkeys(recorded, jnp.ones(1))
    assert decayed(params) == {k for k in recorded if recorded[k]} - {"LayerNorm.scale"}
    assert decayed(params, no_decay="(?i)norm|bias") == {"dense.weight", "embeddings.weight"}


@pytest.mark.parametrize("make", models.MODELS)
def test_biases_and_norms_do_not_decay_in_any_framework(make):
    model = make()
    assert decayed(model.params) == {model.table, model.kernel}


def test_skips_without_fp16_too():
    end, state = h.run(deberta(0), jnp.ones(1), [jnp.array([np.nan])])
    assert (end, ox.metrics(state)["skipped_steps"]) == (1, 1)


def test_accumulation_averages_and_survives_an_overflow():
    flags = {"learning_rate": 0.1, "fp16": True, "loss_scale": 1, "lookahead_k": 2}
    params, grads = h.tree(0, jnp.float16), h.gradients(6)
    means = [optax.tree.scale(0.5, optax.tree.add(*grads[i : i + 2])) for i in (0, 2, 4)]
    grads.insert(3, optax.tree.scale(np.inf, grads[0]))
    _, ours = h.run(deberta(3, accumulation_steps=2, **flags), params, grads)
    _, expected = h.run(deberta(3, **flags), params, means)
    h.assert_close(*(optax.tree.get(state, "master") for state in (ours, expected)))


@pytest.mark.parametrize(
    "bad",
    [
        {"adam_beta1": 1},
        {"lr_schedule": "linear"},
        {"opt_type": "sgd"},
        {"fp16": "false"},
        {"warmup_proportion": 10},
    ],
)
def test_bad_flags_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        deberta(10, **bad)
