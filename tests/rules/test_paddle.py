"""PaddlePaddle's recorded runs."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

ADAMAX = h.cases("paddle_adamax")
OTHERS = h.cases("paddle_sgd_adam_lamb")
SPARSE = h.cases("paddle_sparse_momentum")
SPECIAL = {"per_param", "groups", "groups_global_norm", "missing_grad"}
pytestmark = pytest.mark.usefixtures("x64")
dtypes = pytest.mark.parametrize("dtype", ["float64", "float32"])


def settings(hyper):
    names = {"learning_rate": "learning_rate", "beta1": "b1", "beta2": "b2", "epsilon": "eps"}
    out = {ours: hyper[theirs] for theirs, ours in names.items() if theirs in hyper}
    if decay := hyper.get("weight_decay"):
        out["l1_decay" if decay["kind"] == "l1" else "l2_decay"] = decay["coeff"]
    if steps := hyper.get("scheduler"):
        out["learning_rate"] = optax.exponential_decay(
            hyper["learning_rate"], steps["step_size"], steps["gamma"], staircase=True
        )
    if "lamb_weight_decay" in hyper:
        out["weight_decay"] = hyper["lamb_weight_decay"]
        out["mask"] = "w" if "exclude_from_weight_decay" in hyper else None
        adapts = hyper["always_adapt"] or hyper["lamb_weight_decay"]
        out["adapt_mask"] = out["mask"] if adapts else False
    return out


def clip(hyper):
    match hyper.get("grad_clip"):
        case {"kind": "value", "min": low, "max": high}:
            return ox.clip_by_value(low, high)
        case {"kind": "norm", "clip_norm": limit}:
            return ox.clip_by_norm(limit)
        case {"kind": "global_norm", "clip_norm": limit}:
            return ox.clip_by_global_norm(limit)
    return optax.identity()


@dtypes
@pytest.mark.parametrize("name", [name for name in ADAMAX | OTHERS if name not in SPECIAL])
def test_dense(name, dtype):
    case = (ADAMAX | OTHERS)[name]
    optimizer = getattr(ox, case["optimizer"])(**settings(case["hyper"]))
    state = h.replay(optax.chain(clip(case["hyper"]), optimizer), case, dtype)
    fields = {"moment": "mu", "moment1": "mu", "inf_norm": "nu", "moment2": "nu"}
    for theirs in case["final_state"].keys() & fields:
        ours = optax.tree.get(state, fields[theirs])
        h.assert_state(ours, case["final_state"][theirs], case["tolerance"][dtype]["state"])


@dtypes
@pytest.mark.parametrize("name", ["groups", "groups_global_norm"])
def test_groups(name, dtype):
    case = ADAMAX[name]
    groups = []
    for group in case["hyper"]["groups"]:
        own = settings(group)
        scale = own.pop("learning_rate", 1.0)
        groups.append({"mask": "|".join(group["params"]), "lr_scale": scale, **own})

    def optimizer(**settings):  # Paddle clips each group on its own.
        return optax.chain(clip(case["hyper"]), ox.adamax(**settings))

    h.replay(ox.param_groups(optimizer, groups, **settings(case["hyper"])), case, dtype)


@dtypes
def test_per_parameter_settings(dtype):
    case = ADAMAX["per_param"]
    own = {"mask": "b", "lr_scale": 0.5, "l2_decay": 0.0, "l1_decay": 0.1}
    tx = optax.chain(
        ox.clip_by_global_norm(1.5, mask="^(?!b)"),
        ox.param_groups(ox.adamax, [own], **settings(case["hyper"])),
    )
    h.replay(tx, case, dtype)


def test_a_missing_gradient_is_zeros_so_only_the_other_leaf_follows_paddle():
    case = ADAMAX["missing_grad"]
    params = h.arrays(case["params"], "float64")
    (gap,) = {k for step in case["steps"] for k, g in step["grads"].items() if g is None}
    grads = [
        {k: 0 * params[k] if g is None else jnp.array(g) for k, g in step["grads"].items()}
        for step in case["steps"]
    ]
    end, _ = h.run(ox.adamax(**settings(case["hyper"])), params, grads)
    for name, recorded in case["steps"][-1]["params"].items():
        error = np.abs(end[name] - np.array(recorded)).max()
        assert (error <= case["tolerance"]["float64"]["params"]) == (name != gap)


def sparse_case(case, dtype):
    hyper, shape = case["hyper"], np.shape(case["params"]["w"])
    decays = hyper["regularization_method"] == "l2_decay"
    tx = ox.sparse_momentum(
        hyper["learning_rate"],
        hyper["mu"],
        nesterov=hyper["use_nesterov"],
        rescale_grad=hyper["rescale_grad"],
        l2_decay=hyper["regularization_coeff"] * decays,
    )
    grads = [
        {"w": ox.IndexedSlices(s["index"], np.array(s["grads"]["w"], dtype), shape, hyper["axis"])}
        for s in case["steps"]
    ]
    return tx, grads


@dtypes
@pytest.mark.parametrize("name", [name for name in SPARSE if name != "master_weights"])
def test_sparse_momentum(name, dtype):
    case = SPARSE[name]
    tx, grads = sparse_case(case, dtype)
    velocity = h.arrays(case["initial_state"]["velocity"], dtype)
    state = optax.tree.set(tx.init(velocity), trace=velocity)
    trace = optax.tree.get(h.replay(tx, case, dtype, grads, state), "trace")
    h.assert_state(trace, case["final_state"]["velocity"], case["tolerance"][dtype]["state"])


def test_sparse_momentum_with_master_weights():
    # Paddle's CPU op has no half kernel, so the recorded weights are the master copy.
    case = SPARSE["master_weights"]
    tx, grads = sparse_case(case, "float32")
    tx, master = ox.master_weights(tx), h.arrays(case["initial_state"]["master"], "float32")
    params = optax.tree.cast(master, jnp.float16)
    steps = h.history(tx, params, grads, tx.init(params)._replace(master=master))
    for (params, state), step in zip(steps, case["steps"], strict=True):
        expected = h.arrays(step["params"], "float64")
        h.assert_close(state.master, expected, 0, case["tolerance"]["float32"]["params"])
        np.testing.assert_array_equal(params["w"], state.master["w"].astype(jnp.float16))
