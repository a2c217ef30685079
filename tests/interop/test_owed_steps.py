"""The steps that a deferred optimizer owes, when its tables or its groups change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h

RULES = [
    ox.deferred_adam(0.01, weight_decay=0.01),
    ox.deferred_momentum(0.01, 0.5, l2_decay=0.005),
]


def moved(state, tx, params, message=None):
    load = functools.partial(import_state, export_state(state, None, "optaxx"), tx.init(params))
    if message is None:
        return load(params, "optaxx", strict=False)
    with pytest.warns(UserWarning, match=message):
        return load(params, "optaxx", strict=False)


def assert_is_refused(state, tx, params, tables="''"):
    with pytest.raises(ValueError, match=f"weights of {tables} are behind.*catch_up"):
        moved(state, tx, params)


def train(tx, w, state, steps):
    """Row 0 alone has a gradient."""
    grads = ox.IndexedSlices([0], [1.0], w.shape)
    return jax.lax.fori_loop(0, steps, lambda _, x: h.stepper(tx)(*x, grads), (w, state))


def as_version_1(state):
    return state._replace(settled_at=jnp.zeros_like(state.settled_at))


@pytest.mark.parametrize("tx", RULES)
@pytest.mark.parametrize("rows", [2500, 4200, 9000])
@pytest.mark.slow
def test_a_resized_table_goes_on_as_it_would_have(tx, rows):
    w, state = train(tx, w := jnp.ones(4096), tx.init(w), 2500)
    kept, resized = min(rows, 4096), jnp.concatenate([w, jnp.ones(9000)])[:rows]
    new = moved(state, tx, resized, "resized from 4096")
    got, want = (ox.catch_up(*train(tx, *x, 2100))[0] for x in ((resized, new), (w, state)))
    np.testing.assert_array_equal(got[:kept], want[:kept])
    h.assert_close(got[kept:], (1 - 1e-4) ** 2100, 2e-3)


@pytest.mark.parametrize("tx", RULES)
@pytest.mark.slow
def test_a_state_of_version_1_keeps_its_order_of_turns_until_all_are_current(tx):
    w, state = train(tx, w := jnp.ones(4096), as_version_1(tx.init(w)), 1000)
    np.testing.assert_array_equal(state.since[""][2:2000], np.arange(2, 2000) // 2 + 1)
    assert ox.metrics(state)["steps_behind"] == 1000
    assert_is_refused(state, tx, jnp.ones(9000))
    moved(state, tx, w[:4000], "resized")
    w, state = ox.catch_up(*train(tx, w, state, 2500))
    h.assert_close(w[1:], (1 - 1e-4) ** 3500, 2e-3)
    w, state = train(tx, w, state, 10)
    moved(state, tx, jnp.ones(9000), "resized")


def grouped(*groups):
    return ox.param_groups(ox.deferred_adam, groups, learning_rate=0.01)


FAST_A, FAST_B = ({"mask": k, "lr_scale": 10} for k in "ab")
WEIGHTS = dict.fromkeys("abc", jnp.zeros(300))


def behind(tx):
    grads = [dict.fromkeys("abc", ox.IndexedSlices([200 + i], [1.0], (300,))) for i in range(10)]
    return h.run(tx, WEIGHTS, grads)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (grouped(FAST_A, {"mask": "b"}), grouped({"mask": "b"}, FAST_A)),
        (grouped(FAST_A, FAST_B), grouped({"mask": "a|b", "lr_scale": 10})),
        (grouped({"mask": "a|b", "lr_scale": 10}), grouped(FAST_B, FAST_A)),
        (ox.deferred_adam(0.01), grouped(FAST_A)),
        (grouped({"mask": "a"}), ox.deferred_adam(0.01)),
    ],
    ids=["reordered", "merged", "split", "grouped", "ungrouped"],
)
@pytest.mark.filterwarnings("ignore:(?s).*dropped. group0/DeferredAdam.stale_rows$")
def test_regrouped_tables_are_paid_at_their_own_rates(old, new):
    w, state = behind(old)
    got, want = (jax.jit(ox.catch_up)(w, x)[0] for x in (moved(state, new, w), state))
    assert abs(want["a"] - w["a"]).max() > 0.01
    h.assert_close(got, want, 0, 0)


@pytest.mark.parametrize(
    ("new", "lost"), [(ox.deferred_adam(0.01), "'a'"), (ox.lazy(ox.adam()), "'a', 'b'.* 'c'")]
)
def test_steps_that_cannot_go_along_are_refused(new, lost):
    w, state = behind(grouped(FAST_A))
    assert_is_refused(state, new, w, lost)
    moved(ox.catch_up(w, state)[1], new, w, "differs")


def test_new_columns_of_rows_that_are_behind_are_refused():
    tx, w = RULES[0], jnp.ones((300, 2))
    state = h.run(tx, w, [ox.IndexedSlices([0], w[:1], w.shape)])[1]
    assert_is_refused(state, tx, jnp.ones((300, 3)))


def test_reordered_groups_keep_their_injected_rates():
    make, groups = optax.inject_hyperparams(optax.adam), [FAST_A, {"mask": "b", "b1": 0.5}]
    old, new = (ox.param_groups(make, x, learning_rate=0.01) for x in (groups, groups[::-1]))
    w, state = h.run(old, WEIGHTS, [dict.fromkeys("abc", jnp.ones(300))])
    h.assert_close(h.run(new, w, [w], moved(state, new, w))[0], h.run(old, w, [w], state)[0], 0, 0)


def on_a_stack(tx, stack, state=None):
    grads = [ox.IndexedSlices(([1], [k]), [[1.0]], stack.shape, (0, 1)) for k in (0, 2, 0, 1)]
    return h.run(tx, stack, grads, state)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ox.deferred_adam, 0.1),
        functools.partial(ox.average_weights, ox.sgd(0.1), 0.5),
    ],
)
def test_a_run_can_move_to_stacked(make):
    with pytest.warns(UserWarning, match="stack of tables"):
        stack, state = ox.catch_up(*on_a_stack(make(), jnp.ones((2, 3, 1))))
        expected = on_a_stack(make(), stack, state)
    tx = make(stacked=True)
    got = on_a_stack(tx, stack, moved(state, tx, stack))
    read = ox.averaged_weights if hasattr(state, "average") else lambda *x: ox.catch_up(*x)[0]
    h.assert_close(read(*got), read(*expected))


def test_a_stack_whose_tables_grow_cannot_keep_the_steps_that_it_is_owed():
    tx = ox.deferred_adam(0.1, stacked=True)
    stack, state = on_a_stack(tx, jnp.ones((2, 3, 1)))
    assert_is_refused(state, tx, jnp.ones((2, 5, 1)))
    moved(state, tx, jnp.ones((3, 3, 1)), "resized")
    moved(ox.catch_up(stack, state)[1], tx, jnp.ones((2, 5, 1)), "resized")
