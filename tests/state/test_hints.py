"""A hint saves work. No result may depend on one."""

import gc

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from optaxx._state.hints import DERIVATIONS, SQUARES, Hint
from optaxx._state.skipped_step import SKIPS
from tests import helpers as h
from tests.table import with_small_int8

HINTS = {"derivations": DERIVATIONS, "skips": SKIPS, "squares": SQUARES}
INT8 = with_small_int8(ox.adamw(0.1, state_dtype=jnp.int8))
CLIP = ox.clip_by_global_norm(1.0)
# Between them, these hold everything that reads a hint, and everything that rounds at random.
CHAINS = {
    "tables": ox.master_weights(
        ox.average_weights(ox.prune(optax.chain(CLIP, ox.lazy(INT8)), 20), 0.5), bits=24
    ),
    "rounding in lazy": ox.lazy(ox.stochastic_rounding(ox.sgd(0.1, 0.9, state_dtype="bfloat16"))),
    "dense": ox.master_weights(ox.lookahead(ox.accumulate(INT8, 2), sync_period=2)),
    "deferred": ox.skip_spikes(ox.master_weights(ox.deferred_adam(0.1, weight_decay=0.1))),
}
READ = {
    "tables": ["derivations", "skips", "squares"],
    "rounding in lazy": ["skips"],
    "dense": ["derivations", "skips"],
    "deferred": ["derivations", "skips", "squares"],
}


def run(tx):
    grads = h.sparse_gradients(5)
    grads[2]["bias"] *= jnp.nan
    return h.run(ox.skip_nonfinite(tx), h.tree(0, jnp.bfloat16), grads)


def assert_same(actual, expected):
    """The tolerance is far below one unit of any array that is rounded."""
    h.assert_close(actual, expected, 1e-6, 1e-7)


def test_these_are_all_the_hints():
    assert {x for x in gc.get_objects() if type(x) is Hint} == set(HINTS.values())


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.slow
def test_turning_a_hint_off_changes_no_result(chain, monkeypatch):
    expected = run(CHAINS[chain])
    for name in READ[chain]:
        lost = []
        with monkeypatch.context() as patch:
            patch.setattr(HINTS[name], "get", lambda x, k=name: lost.append(Hint.get(HINTS[k], x)))  # noqa: B023
            assert_same(run(CHAINS[chain]), expected)
        assert any(x is not None for x in lost), f"{name} never arrived, so nothing was tested"


@pytest.mark.parametrize(
    "rule", [INT8, ox.stochastic_rounding(ox.sgd(0.01))], ids=["int8", "weights"]
)
def test_a_jit_inside_lazy_loses_every_hint_and_changes_no_result(rule):
    assert_same(run(ox.lazy(rule._replace(update=jax.jit(rule.update)))), run(ox.lazy(rule)))


def test_a_link_that_changes_a_rules_new_state_overrules_what_the_rule_wrote():
    def halved(rule):
        def update(grads, state, params):
            updates, state = rule.update(grads, state, params)
            return updates, jax.tree.map(lambda x: x / 2 if x.ndim else x, state)

        return ox.lazy(optax.GradientTransformation(rule.init, update))

    ours, stock = (run(halved(rule))[1] for rule in (ox.scale_by_momentum(), optax.trace(0.9)))
    h.assert_close(*(optax.tree.get(state, "trace") for state in (ours, stock)))


def test_a_hint_ends_with_its_block_even_on_an_error():
    tx, params = ox.skip_nonfinite(ox.lazy(ox.adamw(0.1))), h.tree()
    state = tx.init(params)
    with pytest.raises(ValueError, match="needs the parameters"):
        jax.eval_shape(lambda: tx.update(h.sparse_gradients(1)[0], state))
    assert SKIPS.get(state.inner_state) is None
