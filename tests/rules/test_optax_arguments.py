"""A name that we share with optax takes optax's arguments."""

import inspect

import chex
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from tests import helpers as h

SHARED = [x for x in ox.__all__ if inspect.isfunction(getattr(optax, x, None))]
DECAY = optax.linear_schedule(0.5, 0.1, 4)
MASK = {"bias": False, "kernel": True, "table": True}


@pytest.mark.parametrize("name", SHARED)
def test_every_keyword_is_taken_in_its_place(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (ox, optax))
    assert theirs.keys() <= ours.keys()
    if name != "lookahead":  # Its first argument has two names.
        in_order = [k for k, x in theirs.items() if x.kind == x.POSITIONAL_OR_KEYWORD]
        assert list(ours)[: len(in_order)] == in_order


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("adamw", (0.1,), {}),
        ("adamw", (0.1, 0.8, 0.9, 0.1, 0.2, "float32", DECAY, MASK), {"nesterov": True}),
        ("adam", (0.1,), {"nesterov": True, "eps_root": 0.1}),
        ("radam", (0.1, 0.8, 0.5, 1e-12, 0.1, 4.0), {"nesterov": True}),
        ("radam", (0.1, 0.8, 0.9, 1e-12, 0.1, 4.5), {"nesterov": True}),
        ("lamb", (0.1, 0.8, 0.9, 0.1, 0.2, DECAY, MASK), {}),
        ("sgd", (0.1, 0.9, True, "float32"), {}),
        ("scale_by_trust_ratio", (2.5, 0.1, 0.3), {}),
        ("scale_by_learning_rate", (0.1,), {"flip_sign": False}),
        ("scale_by_learning_rate", (), {}),
    ],
)
def test_a_call_written_for_optax_gives_optaxs_steps(name, args, keywords):
    ours, theirs = (
        h.run(getattr(x, name)(*args, **keywords), h.tree(), h.gradients(8))[0] for x in (ox, optax)
    )
    h.assert_close(ours, theirs, 1e-5, 1e-5)


@pytest.mark.parametrize("reset", [False, True])
def test_lookahead(reset):
    keywords = {"fast_optimizer": optax.adam(0.1), "sync_period": 2, "slow_step_size": 0.3}
    ours, theirs = (x.lookahead(**keywords, reset_state=reset) for x in (ox, optax))
    expected, _ = h.run(theirs, optax.LookaheadParams.init_synced(h.tree()), h.gradients(5))
    h.assert_close(h.run(ours, h.tree(), h.gradients(5))[0], expected.fast)


def test_a_moments_own_dtype():
    state = ox.adam(mu_dtype=jnp.bfloat16).init(jnp.ones(1))
    assert [optax.tree.get(state, x).dtype for x in ("mu", "nu")] == ["bfloat16", "float32"]
    with pytest.raises(ValueError, match="accumulator_dtype must be"):
        ox.sgd(0.1, 0.9, accumulator_dtype=jnp.float16)


def test_mu_dtype_may_be_complex():
    w = jnp.array([1 + 2j, -3j])
    ours, stock = (
        h.run(adam(0.1, mu_dtype=jnp.complex64), w, [w, 1j * w])[0]
        for adam in (ox.adam, optax.adam)
    )
    chex.assert_trees_all_close(ours, stock, rtol=1e-5)


def test_two_dtypes_for_the_velocity_are_refused():
    with pytest.raises(ValueError, match="accumulator_dtype and state_dtype are one setting"):
        ox.sgd(0.1, 0.9, accumulator_dtype="bfloat16", state_dtype="int8")
