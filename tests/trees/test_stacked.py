"""Layers that are stacked for `scan` train as they do apart."""

import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from tests import helpers as h

SHAPES = {"bias": (3, 4), "kernel": (3, 5, 4), "head": (4, 2)}
STACKED, RATES = "bias|kernel", [0.25, 0.5, 1.0]


def tree(seed):
    x = h.tree(seed, shapes=SHAPES)
    return x | {"kernel": x["kernel"] * jnp.array([0.1, 1, 10])[:, None, None]}


def apart(x):
    return {"head": x["head"]} | {f"{k}{i}": x[k][i] for k in ("bias", "kernel") for i in range(3)}


def by_layer(stacked):
    groups = [{"mask": f"{i}$", "lr_scale": rate} for i, rate in enumerate(RATES)]
    groups = [{"mask": stacked, "lr_scale": RATES}] if stacked else groups
    return ox.param_groups(
        ox.adamw, groups, learning_rate=0.1, weight_decay=0.5, mask="kernel|head"
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda s: ox.lamb(0.1, weight_decay=0.1, max_weight_norm=20, stacked=s),
        lambda s: optax.chain(ox.clip_by_norm(2.0, stacked=s), ox.sgd(0.1)),
        lambda s: ox.prune(ox.sgd(0.1), 50, stacked=s),
        lambda s: ox.prune(ox.sgd(0.1), lambda t: 20.0 * t, period=1, per_tensor=True, stacked=s),
        by_layer,
    ],
)
def test_stacked_equals_unstacked(make):
    params, grads = tree(0) | {"bias": jnp.zeros((3, 4))}, [tree(seed) for seed in (1, 2, 3)]
    end, _ = h.run(make(STACKED), params, grads)
    h.assert_close(apart(end), h.run(make(None), apart(params), list(map(apart, grads)))[0])
    assert end["bias"].all()


def test_each_layer_shows_its_trust_ratio():
    _, state = h.run(ox.lamb(stacked=STACKED), tree(0), [tree(1)])
    assert {k: x.shape for k, x in ox.trust_ratios(state).items()} == {
        "bias": (3,),
        "kernel": (3,),
        "head": (),
    }


def test_misuse_is_loud():
    with pytest.raises(ValueError, match=r"'head' has shape \(4, 2\).*each layer"):
        h.run(by_layer("head"), tree(0), [tree(0)])
    with pytest.raises(ValueError, match="no axis to count layers"):
        ox.lamb(stacked=True).init({"scalar": jnp.ones(())})
