"""The average of the weights, against float64 NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h

LAZY = ox.lazy(ox.adam(0.1))


def warming(count):
    return count / (count + 3)


def exact(start, steps, decay):
    average = jax.tree.map(lambda x: np.asarray(x, float), start)
    for count, weights in enumerate(steps):
        d = decay(count) if callable(decay) else decay
        average = {k: d * x + (1 - d) * np.asarray(weights[k], float) for k, x in average.items()}
    return average


@pytest.mark.parametrize("decay", [0.0, 0.9, 1.0, warming])
@pytest.mark.parametrize("form", ["rows", "columns", "mixed"])
def test_equals_the_plain_average(decay, form):
    grads = h.sparse_gradients(9, axis=int(form == "columns"))
    grads = [h.densify(g) if form == "mixed" and i % 4 == 2 else g for i, g in enumerate(grads)]
    inner = ox.adagrad(0.1) if form == "mixed" else LAZY
    steps = h.history(ox.average_weights(inner, decay), h.tree(), grads)
    h.assert_close(ox.averaged_weights(*steps[-1]), exact(h.tree(), [w for w, _ in steps], decay))
    h.assert_close(steps[-1][0], h.run(inner, h.tree(), grads)[0])


def average(tx):
    return ox.average_weights(tx, warming)


def master_24(tx):
    return ox.master_weights(tx, bits=24)


@pytest.mark.parametrize("precise", [ox.master_weights, master_24, ox.stochastic_rounding])
@pytest.mark.parametrize("outermost", [True, False])
def test_follows_master_weights_and_ignores_skipped_steps(precise, outermost):
    if outermost:
        tx = average(ox.dynamic_loss_scale(precise(LAZY)))
    else:
        tx = ox.dynamic_loss_scale(precise(average(LAZY)))
    start, grads = h.tree(0, jnp.bfloat16), h.sparse_gradients(8)
    grads[3]["bias"] *= jnp.inf
    steps = h.history(tx, start, grads)
    chex.assert_trees_all_equal(*(ox.averaged_weights(*steps[i]) for i in (2, 3)))
    taken = [ox.get_master_weights(*x) for x in steps[:3] + steps[4:]]
    h.assert_close(ox.averaged_weights(*steps[-1]), exact(start, taken, warming))


def test_a_row_that_is_idle_for_100000_steps_is_off_only_by_the_clocks_rounding():
    tx, w = ox.average_weights(ox.sgd(1.0), 0.99999), jnp.zeros(2)

    def step(carry, row):
        return h.stepper(tx)(*carry, ox.IndexedSlices(row, -1.0, (2,))), None

    end = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(100_000).clip(max=1))[0]
    h.assert_close(ox.averaged_weights(*end)[0], 1 - 0.99999**100_000, 0, 100_000 * 2**-31)


def test_starts_from_weights_that_are_loaded_after_init():
    tx = ox.average_weights(LAZY, 0.9)
    steps = h.history(tx, h.tree(7), h.sparse_gradients(2), tx.init(h.tree(0)))
    h.assert_close(ox.averaged_weights(*steps[-1]), exact(h.tree(7), [w for w, _ in steps], 0.9))


def test_one_group_can_be_averaged_beside_a_deferred_one():
    tx = ox.param_groups(
        lambda table=False: ox.deferred_adam() if table else ox.average_weights(LAZY, 1.0),
        [{"mask": "table", "table": True}],
    )
    end, state = ox.catch_up(*h.run(tx, h.tree(), h.sparse_gradients(3)))
    h.assert_close(ox.averaged_weights(end, state), {**h.tree(), "table": end["table"]})


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (average(ox.deferred_adam()), "would miss the steps"),
        (average(optax.MultiSteps(LAZY, 2)), "MultiStepsState takes no step"),
        (ox.lazy(average(ox.adam())), "outside lazy"),
        (ox.lookahead(average(LAZY)), "rows that lookahead moves"),
        (optax.chain(average(LAZY), ox.add_decay(0.1)), "might move more rows"),
        (average(optax.masked(ox.skip_nonfinite(LAZY), True)), "only some of the parameters"),
        (LAZY, "has no average"),
    ],
)
def test_what_would_be_wrong_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        ox.averaged_weights(h.tree(), tx.init(h.tree()))


def test_a_decay_out_of_range_is_refused():
    with pytest.raises(ValueError, match="decay must be"):
        ox.average_weights(LAZY, 1.5)


@pytest.mark.parametrize("start", [1000.0, -1024.0, 1000j])
def test_a_slow_average_does_not_stall_in_float32(start):
    tx, gap = ox.average_weights(ox.sgd(1.0), 0.9999), start / 4096
    grads = jnp.zeros((20_000, 1), type(start)).at[0].set(-gap)
    share = (ox.averaged_weights(*h.scan(tx, jnp.full(1, start), grads)).item() - start) / gap
    assert share == pytest.approx(1 - 0.9999**20_000, abs=0.03)


def test_the_average_of_a_constant_weight_is_that_weight():
    tx, w = ox.average_weights(ox.sgd(1.0), 0.9999), jnp.array([1.0, 0.0, -0.3])
    assert ox.averaged_weights(*h.scan(tx, w, jnp.zeros((1000, 3)))).tolist() == w.tolist()


@pytest.mark.parametrize("sparse", [True, False])
def test_setting_the_weights_leaves_the_average_as_it_was_unless_no_step_was_taken(sparse):
    tx, w = ox.master_weights(ox.average_weights(ox.sgd(0.1), 0.9)), jnp.ones((2, 1), jnp.bfloat16)
    g, new = ox.IndexedSlices([1], [[1.0]], w.shape), jnp.full((2, 1), 5.0)
    run = h.run(tx, w, [g if sparse else g.to_dense()] * 20)
    h.assert_close(
        ox.averaged_weights(*ox.set_master_weights(*run, new)), ox.averaged_weights(*run)
    )
    h.assert_close(ox.averaged_weights(*ox.set_master_weights(w, tx.init(w), new)), new)
