"""A step on a stack of tables gives what it gives on the flat table."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests.table import TABLE, with_small_int8

STACK = 2, 8, 4  # The contract's table, cut in two.
EACH = np.arange(2)[:, None]
IDS = np.random.default_rng(0).integers(0, 7, (6, 2, 3))  # For each step.


def loss(params, look_up, ids):
    rows = look_up(params["table"], ids).astype(jnp.float32)
    return jnp.sin(rows @ params["kernel"].T.astype(jnp.float32)).sum() + params["bias"].sum()


def two_indices(stack, ids):
    return stack[EACH, ids]


def flat(table, ids):
    return table[ids + STACK[1] * EACH]


def train(tx, params, look_up):
    """Returns the weights, their average if there is one, and the last update of the table."""
    grad = ox.sparse_value_and_grad(
        lambda p, s, ids: ox.scale_loss(loss(p, look_up, ids), s), "table"
    )

    @jax.jit
    def step(params, state, ids):
        params, state = ox.catch_up(params, state, grad(params, state, ids)[1])
        updates, state = tx.update(grad(params, state, ids)[1], state, params)
        return optax.apply_updates(params, updates), state, updates["table"]

    state = tx.init(params)
    for ids in IDS:
        params, state, update = step(params, state, ids)
    return params, state, update


def check_as_flat(for_stack, for_flat, dtype=jnp.float32, look_ups=(two_indices, flat)):
    params = h.tree(dtype=dtype)
    as_stack = params | {"table": params["table"].reshape(STACK)}
    *ours, our_update = train(for_stack, as_stack, look_ups[0])
    *theirs, their_update = train(for_flat, params, look_ups[1])

    assert h.is_sparse(our_update) == h.is_sparse(their_update)
    if h.is_sparse(our_update):
        assert our_update.values.size == their_update.values.size
    h.assert_close(jax.tree.map(jnp.ravel, ours), jax.tree.map(jnp.ravel, theirs), atol=1e-5)


def made(entry, **stacked):
    if entry.for_stacks is None:
        return entry.make(entry.rate)
    return entry.for_stacks(entry.rate, **stacked)


# Muon takes only the flat table for a matrix.
@pytest.mark.parametrize("name", [name for name in TABLE if name != "muon"])
def test_every_transformation_gives_the_flat_tables_weights_and_state(name):
    entry = TABLE[name]
    check_as_flat(made(entry, stacked="table"), made(entry), entry.dtype)


def guarded(tx):
    return ox.dynamic_loss_scale(optax.chain(ox.clip_by_global_norm(1.0), tx), init_scale=1.0)


ROW_WISE = functools.partial(ox.adagrad, 0.5, row_wise=True)
CHAINS = {
    "stock": lambda **_: ox.lazy(optax.adamw(0.1, weight_decay=0.1)),
    "lamb": lambda **_: ox.lazy(ox.lamb(0.1)),
    "int8": lambda **_: with_small_int8(ox.lazy(ox.adam(0.1, state_dtype=jnp.int8))),
    "int8_adagrad": lambda **_: with_small_int8(ox.adagrad(0.5, state_dtype=jnp.int8)),
    "compact": lambda **_: with_small_int8(ox.lazy(ox.compact_state(optax.adam(0.1)))),
    "rounded": lambda **_: ox.stochastic_rounding(ox.lazy(ox.adam(0.1, state_dtype="bfloat16"))),
    "row_wise_with_decay": lambda **stacked: ox.lazy(ROW_WISE(l2_decay=0.1, **stacked)),
    "guarded": lambda **stacked: guarded(ox.master_weights(ROW_WISE(**stacked), bits=24)),
    "deferred": lambda **stacked: guarded(ox.stochastic_rounding(ox.deferred_adam(0.1, **stacked))),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_give_the_flat_tables_weights_and_state(name):
    check_as_flat(CHAINS[name](stacked="table"), CHAINS[name](), jnp.bfloat16)


@pytest.mark.parametrize(
    "make",
    [
        ROW_WISE,
        functools.partial(ox.deferred_adam, 0.1),
        functools.partial(ox.average_weights, ox.sgd(0.1), 0.9),
        CHAINS["row_wise_with_decay"],
        CHAINS["int8"],
    ],
)
@pytest.mark.parametrize(
    "look_ups",
    [
        (lambda t, i: t[:, i[0]], lambda t, i: flat(t, i[:1])),
        (lambda t, i: t[i[0, 0] % 2], lambda t, i: t[i[0, 0] % 2 * 8 + jnp.arange(8)]),
    ],
)
def test_columns_and_whole_tables_of_a_stack_are_rows_too(make, look_ups):
    check_as_flat(make(stacked="table"), make(), look_ups=look_ups)


def as_whole_tables(grad):
    return ox.IndexedSlices(np.arange(2), grad.to_dense(), STACK)


@pytest.mark.parametrize(
    ("tx", "advice"),
    [
        (ox.deferred_adam(0.1), "optimizer's stacked="),
        (ox.average_weights(ox.sgd(0.1), 0.9), "stacked= of average_weights"),
    ],
)
def test_without_stacked_the_state_stays_as_it_is_and_a_warning_names_the_argument(tx, advice):
    stack = h.tree()["table"].reshape(STACK)
    grads = [ox.IndexedSlices((EACH, ids), stack[EACH, ids], STACK, (0, 1)) for ids in IDS]
    with pytest.warns(UserWarning, match=f"stack of tables.*{advice}") as said:
        ours = h.run(tx, stack, grads)
    assert {Path(warning.filename).name for warning in said} == {"helpers.py"}  # The user's line.
    h.assert_close(ours, h.run(tx, stack, list(map(as_whole_tables, grads))))
    assert (2, 8) not in [x.shape for x in jax.tree.leaves(ours[1])]


def test_row_wise_adagrad_does_not_take_a_table_for_a_row():
    stack = jnp.zeros((4, 1000, 64))
    grad = ox.sparse_value_and_grad(lambda t: t[:, jnp.array([5])].sum(), True)(stack)[1]
    for tx in ROW_WISE(), ox.lazy(ROW_WISE(weight_decay=0.1)):
        with pytest.raises(ValueError, match="Adagrad's stacked="):
            h.run(tx, stack, [grad])

    for g in (grad, grad.to_dense()):
        after, _ = h.run(ox.adagrad(0.1, 0.0, row_wise=True, stacked=True), stack, [g])
        h.assert_close(after, stack.at[:, 5].set(-0.1))


def test_int8_scales_that_several_rows_share_are_refused_inside_lazy():
    stack, tx = jnp.ones((2, 2048, 2)), ox.lazy(ox.adam(state_dtype=jnp.int8))
    grad = ox.IndexedSlices(([1], [7]), jnp.ones((1, 2)), stack.shape, (0, 1))
    with pytest.raises(ValueError, match=r"too short.*bfloat16 state"):
        h.run(tx, stack, [grad])


@pytest.mark.parametrize("made_with", [{"row_wise": False}, {"stacked": None}, {"stacked": True}])
def test_row_wise_adagrad_refuses_the_state_of_other_arguments(made_with):
    params = {"grid": jnp.ones(STACK), "table": jnp.ones((8, 4))}
    state = ROW_WISE(**{"stacked": "grid"} | made_with).init(params)
    with pytest.raises(ValueError, match="not one number for each row"):
        ROW_WISE(stacked="grid").update(params, state, params)


@pytest.mark.parametrize("rows", [(0, 1), [EACH, EACH], np.array([0, 1])], ids=str)
def test_reset_rows_wipes_whole_tables_only_if_the_dots_say_so(rows):
    params, tx = {"grid": jnp.ones(STACK)}, ROW_WISE(stacked="grid")
    reset = functools.partial(ox.reset_rows, tx, params, tx.init(params), values={"grid": 0.0})
    with pytest.raises(ValueError, match="three dots"):
        reset({"grid": rows})
    assert reset({"grid": (1, ...)})[0]["grid"].any((1, 2)).tolist() == [True, False]


def test_a_clip_and_a_rate_for_each_table_keep_the_gradient_sparse():
    stack = h.tree()["table"].reshape(STACK)
    grad = ox.IndexedSlices((EACH, IDS[0]), stack[EACH, IDS[0]], STACK, (0, 1))
    clip = ox.clip_by_norm(0.5, stacked=True)
    rates = ox.param_groups(ox.sgd, [{"mask": True, "lr_scale": [1, 3]}], learning_rate=0.1)
    tx = optax.chain(clip, rates)
    update = tx.update(grad, tx.init(stack), stack)[0]
    h.assert_close(update.to_dense(), tx.update(grad.to_dense(), tx.init(stack), stack)[0])

    with pytest.raises(ValueError, match="outside lazy"):
        h.run(ox.lazy(clip), stack, [grad])


@pytest.mark.parametrize("stacked", [True, None])
@pytest.mark.filterwarnings("ignore:.*stack of tables")
def test_deferred_adam_with_ids_by_hand_is_dense_adam(stacked):
    def stack_loss(stack, ids):
        return jnp.sin(stack[EACH, ids]).sum()

    tx, dense = ox.deferred_adam(0.1, stacked=stacked), optax.adam(0.1)
    ours = theirs = h.tree()["table"].reshape(STACK)
    state, dense_state = tx.init(ours), dense.init(theirs)

    @jax.jit
    def step(stack, state, ids):
        stack, state = ox.catch_up(stack, state, {"": (EACH, ids, ...)})
        return h.stepper(tx)(
            stack, state, ox.sparse_value_and_grad(stack_loss, True)(stack, ids)[1]
        )

    for ids in IDS - 2:
        ours, state = step(ours, state, ids)
        theirs, dense_state = h.stepper(dense)(
            theirs, dense_state, jax.grad(stack_loss)(theirs, ids)
        )
    assert ox.metrics(state)["stale_rows"] == 0
    h.assert_close(ox.catch_up(ours, state)[0], theirs, atol=1e-5)


def test_catch_up_refuses_plain_ids_for_a_stack():
    params = {"grid": jnp.ones(STACK)}
    state = ox.deferred_adam(stacked=True).init(params)
    with pytest.raises(ValueError, match=r"'grid' is a stack.*\(tables, ids, \.\.\.\)"):
        ox.catch_up(params, state, {"grid": (EACH, IDS[0])})


@pytest.mark.parametrize("name", ["stock", "int8", "guarded", "deferred"])
def test_reset_rows_gives_what_it_gives_on_the_flat_table(name):
    params, ids = h.tree(dtype=jnp.bfloat16), IDS[0]
    values = jnp.arange(24.0).reshape(2, 3, 4)
    results = []
    for tx, shape, look_up, index in [
        (CHAINS[name](stacked="table"), STACK, two_indices, (EACH, ids, ...)),
        (CHAINS[name](), (16, 4), flat, ids + 8 * EACH),
    ]:
        trained = train(tx, params | {"table": params["table"].reshape(shape)}, look_up)[:2]
        reset = ox.reset_rows(tx, *trained, {"table": index}, {"table": values})
        results.append(jax.tree.map(jnp.ravel, reset))
    h.assert_close(*results)


def test_reset_rows_says_when_it_cannot_reset_one_row_of_a_stack():
    params, tx = {"grid": jnp.ones(STACK)}, ROW_WISE()
    reset = functools.partial(ox.reset_rows, tx, params, tx.init(params), values={"grid": 0.0})
    with pytest.raises(ValueError, match=r"several rows of the stack.*stacked="):
        reset({"grid": (EACH, IDS[0], ...)})
    with pytest.raises(ValueError, match="three dots"):
        reset({"grid": (IDS[0, 0], IDS[0, 1])})
    with pytest.raises(ValueError, match="4 indices"):
        reset({"grid": (0, 0, 0, 0, ...)})
