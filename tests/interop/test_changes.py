"""Resuming after the model or the optimizer has changed."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h
from tests.table import TABLE, with_small_int8

GROWN = h.SHAPES | {"table": (20, 4), "new": (8, 4)}


def resume(old, new, params, message, start=None):
    """The state of `old` after three steps, and what `new` makes of it."""
    start = start or h.tree()
    state = h.run(old, start, h.gradients(3))[1]
    saved = export_state(state, start, "optaxx")
    with pytest.warns(UserWarning, match=f"(?s){message}"):
        return state, import_state(saved, new.init(params), params, "optaxx", strict=False)


def test_with_no_change_it_is_the_strict_import():
    params = h.tree(0, jnp.bfloat16)
    fresh = {name: entry.make(0.1).init(params) for name, entry in TABLE.items()}
    state = jax.tree.map(lambda x: ~x if x.dtype == bool else x + 1, fresh)
    restored = import_state(
        export_state(state, params, "optaxx"), fresh, params, "optaxx", strict=False
    )
    chex.assert_trees_all_equal(restored, state, strict=True)


def test_stock_adam_starts_new_leaves_from_a_typical_moment():
    params = h.tree(0, shapes=GROWN)
    old, new = resume(optax.adam(0.1), optax.adam(0.1), params, "differs")
    h.assert_close(new[0].nu["new"], max(x.mean() for x in old[0].nu.values()))
    chex.assert_trees_all_equal(new[0].nu["table"][:16], old[0].nu["table"])


def test_leaves_are_removed_unfrozen_and_regrouped():
    groups = ox.param_groups(ox.adam, [{"mask": "kernel|bias", "b1": 0.8}])
    params = h.tree(0, shapes={"bias": (4,), "kernel": (8, 4)})
    message = r"dropped: 'table' in Adam.mu, Adam.nu\n.*afresh: 'bias' in group0/Adam.mu"
    old, new = resume(ox.train_only(ox.adam(), "kernel|table"), groups, params, message)
    saved = export_state(new, params, "optaxx")
    np.testing.assert_array_equal(
        saved["group0/Adam.nu/kernel"], optax.tree.get(old, "nu")["kernel"]
    )
    assert saved["group0/Adam.count"] == saved["group0/LearningRate.count"] == 3


@pytest.mark.parametrize("before", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("after", ["float32", "bfloat16", "int8"])
def test_another_state_dtype_and_more_columns(before, after):
    old, new = (with_small_int8(ox.adam(state_dtype=x)) for x in (before, after))
    params = h.tree(0, shapes=h.SHAPES | {"kernel": (8, 6)})
    message = "from 4 to 6" if before == after else f"cast from {before} to {after}"
    states = resume(old, new, params, message)
    expected, got = (
        export_state(*x, "torch") for x in zip(states, (h.tree(), params), strict=True)
    )
    for key, x in expected.items():
        h.assert_close(
            got[key][..., :4] if x.ndim else got[key],
            x,
            {"float32": 0, "bfloat16": 2**-8, "int8": 2**-4}[after],
        )
    assert not got["kernel.exp_avg"][:, 4:].any()


def test_wrappers_are_added_and_dropped_with_another_precision():
    old = ox.dynamic_loss_scale(ox.master_weights(ox.adam(0.1)), init_scale=1)
    new = ox.skip_nonfinite(ox.accumulate(ox.stochastic_rounding(ox.adam(0.1)), 2))
    params, message = h.tree(0, jnp.bfloat16), "dropped: LossScale.*Master.*afresh: Accumulate"
    before, after = resume(old, new, params, message, h.tree(0, jnp.float16))
    chex.assert_trees_all_equal(*(optax.tree.get(x, "AdamState") for x in (before, after)))
    assert ox.metrics(h.run(new, params, h.gradients(2), after)[1])["step"] == 4


def test_another_rule_starts_afresh_but_the_schedule_goes_on():
    _, state = resume(optax.adam(0.1), ox.adamax(lambda t: 0.1 / (1 + t)), h.tree(), "afresh")
    updates, _ = ox.adamax(lambda t: 0.1 / (1 + t)).update(h.tree(), state, h.tree())
    h.assert_close(abs(updates["bias"]), 0.025)


def test_the_default_is_strict_and_says_so():
    saved, params = export_state(ox.adam().init(h.tree()), None, "optaxx"), h.tree(0, shapes=GROWN)
    with pytest.raises(ValueError, match="strict=False"):
        import_state(saved, ox.adam().init(params), params, "optaxx")


@pytest.mark.parametrize("shape", [(8, 6), (10, 4), (10, 6)])
def test_the_average_of_new_entries_starts_from_their_weights(shape):
    tx = ox.average_weights(ox.sgd(0.1), 0.9)
    params, state = h.run(tx, h.tree(), h.gradients(3))
    grown = params | {"kernel": jnp.full(shape, 5.0).at[:8, :4].set(params["kernel"])}
    _, resumed = resume(tx, tx, grown, "resized|afresh")
    expected = grown["kernel"]
    if shape != (10, 6):
        expected = expected.at[:8, :4].set(ox.averaged_weights(params, state)["kernel"])
    h.assert_close(ox.averaged_weights(grown, resumed)["kernel"], expected)


def test_an_average_keeps_its_age_in_a_group_with_another_decay():
    def averaged(decay):
        return ox.average_weights(ox.sgd(0.1), decay)

    old, new = ox.param_groups(averaged, [{"mask": "bias", "decay": 0.5}], decay=0.9), averaged(0.9)
    params, state = h.run(old, h.tree(), h.gradients(3))
    saved = export_state(state, params, "optaxx")
    resumed = import_state(saved, new.init(params), params, "optaxx", strict=False)
    h.assert_close(ox.averaged_weights(params, resumed), ox.averaged_weights(params, state))
