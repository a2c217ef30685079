"""Half-precision weights lose no small step, though nobody has asked for that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx.interop import export_state, import_state
from tests import helpers as h

ROWS, WIDTH, STEPS = 128, 128, 100
RATE = 1e-4  # A fortieth of a last digit in bfloat16, and a fifth in float16.


def factor(x):
    return ox.scale_by_learning_rate(x, flip_sign=False)


def after_a_plateau():
    control = ox.flags.control_from_args({"shrink-lr-no-best-tune-loss": 1, "lr-shrink": 0.25})
    tx = control.wrap(ox.adam(4 * RATE))

    def init(params):
        state = tx.init(params)
        for loss in 1.0, 2.0, 3.0:
            state = control.plateau.report(state, loss)
        return state

    return tx._replace(init=init)


DENSE = {
    "adamw": ox.adamw(RATE),
    "stock rule": optax.chain(optax.scale_by_sign(), ox.scale_by_learning_rate(RATE)),
    "three rates": optax.chain(ox.sgd(8 * RATE), factor(0.5), factor(0.25)),
    "decay between rates": optax.chain(
        factor(RATE), ox.add_decay(RATE), ox.scale_by_learning_rate(1)
    ),
    "deberta": ox.recipes.deberta(0, learning_rate=RATE, lookahead_k=2, accumulation_steps=2),
    "popart": ox.recipes.popart("lamb", lr=RATE, max_weight_norm=1000),
    "lookahead": ox.lookahead(ox.sgd(2 * RATE), 1, 0.5),
    "layer rates": ox.param_groups(
        ox.sgd, [{"mask": "w", "lr_scale": [0.25] * ROWS}], learning_rate=4 * RATE
    ),
    "per_layer": ox.per_layer(ox.adam(RATE), "w"),
    "MultiSteps": optax.MultiSteps(ox.sgd(2 * RATE), 2),
    "the flags' plateau": after_a_plateau(),
}
SPARSE = {
    "sgd": ox.sgd(2 * RATE),
    "row-wise adagrad": ox.adagrad(10 * RATE, row_wise=True),
    "lazy": ox.skip_nonfinite(ox.lazy(ox.adam(2 * RATE))),
    "deferred momentum": ox.deferred_momentum(RATE / 5),
    "deferred adam": ox.deferred_adam(RATE),
}


def moved(tx, dtype, gradient):
    """How far each weight of 1 moves."""

    def step(carry, i):
        grads = {"w": gradient(i)}
        return h.stepper(tx)(*ox.catch_up(*carry, grads), grads), None

    @jax.jit
    def train(params, state):
        return ox.catch_up(*jax.lax.scan(step, (params, state), jnp.arange(STEPS))[0])[0]["w"]

    params = {"w": jnp.ones((ROWS, WIDTH), dtype)}
    state = tx.init(params)
    if isinstance(state, optax.MultiStepsState):
        state = state._replace(acc_grads=optax.tree.cast(state.acc_grads, "float32"))
    return 1 - np.asarray(train(params, state), float)


def ones(_):
    return jnp.ones((ROWS, WIDTH))


def half_the_rows(step):
    ids = jnp.arange(0, ROWS, 2) + step % 2
    return ox.IndexedSlices(ids, jnp.ones((ROWS // 2, WIDTH)), (ROWS, WIDTH))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", DENSE | SPARSE)
def test_small_steps_count_on_average_and_add_little_noise(name, dtype):
    tx = (DENSE | SPARSE)[name]
    gradient = ones if name in DENSE else half_the_rows
    exact = moved(tx, jnp.float32, gradient).mean()
    got = moved(tx, dtype, gradient)
    assert got.mean() == pytest.approx(exact, rel=0.03)
    # Whole digits that come independently have at most this variance. Bias in a weight would add.
    digit = float(jnp.finfo(dtype).epsneg)
    assert got.var() < 1.3 * exact * digit


def test_a_weight_with_no_step_does_not_wander():
    params = h.tree(0, jnp.bfloat16)
    end, _ = h.run(ox.adam(0.1), params, [optax.tree.zeros_like(params)] * 5)
    h.assert_close(end, params, 0, 0)


def test_lazy_rounds_a_row_alike_wherever_it_is_in_the_batch():
    table, tx = jnp.ones((ROWS, WIDTH), jnp.bfloat16), ox.lazy(ox.sgd(1e-3))
    ends = []
    for ids in [7], [1, 2, 7]:
        grad = ox.IndexedSlices(ids, jnp.ones((len(ids), WIDTH)), table.shape)
        ends.append(h.run(tx, table, [grad])[0][7])
    assert (ends[0] != 1).any()
    h.assert_close(*ends, 0, 0)


@pytest.mark.parametrize(
    "link",
    [ox.scale_on_plateau(), ox.clip_by_global_norm(1.0), ox.scale_by_momentum(), optax.ema(0.9)],
)
def test_a_link_that_would_spoil_the_rounding_is_refused_and_the_advice_works(link):
    params, tx = h.tree(0, jnp.bfloat16), optax.chain(ox.adam(), link)
    with pytest.raises(ValueError, match=r"'bias'.*stochastic_rounding"):
        h.run(ox.skip_nonfinite(tx), params, [params])

    old = h.run(tx, h.tree(), h.gradients(2))[1]
    mended = ox.stochastic_rounding(tx)
    with pytest.warns(UserWarning, match="started afresh: Rounding.count$"):
        saved = export_state(old, params, "optaxx")
        state = import_state(saved, mended.init(params), params, "optaxx", strict=False)
    assert ox.metrics(h.run(mended, params, [params], state)[1])["step"] == 3


def test_summary_names_only_the_weights_that_lose_their_steps():
    rules = {"ours": ox.adam(), "stock": optax.adam(1e-3)}
    tx = optax.partition(rules, {"bias": "stock", "kernel": "ours", "table": "ours"})
    assert "half-precision weights: 'bias'. " in ox.summary(tx, h.tree(0, jnp.bfloat16))
