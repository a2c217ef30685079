"""Any optimizer's state in one byte, beside the same optimizer in float32."""

import functools
import inspect
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from optaxx._precision.storage import formats, int8
from optaxx.interop import export_state, import_state
from tests import helpers as h

SHAPES = {"bias": (64,), "kernel": (64, 64)}
X = (
    np.random.default_rng(0).normal(size=(1024, 64)).astype("float32")
    * np.logspace(0, -1, 64, dtype="f")[None]
)
Y = X @ h.tree(1, shapes=SHAPES)["kernel"] / 4 + np.random.default_rng(1).normal(size=X.shape) / 4


def decoded(field):
    return formats.decode(*formats.leaves_of(field), int8.BY_ROW)


def loss(params, rows=slice(None)):
    x, y = jnp.asarray(X)[rows], jnp.asarray(Y)[rows]
    return jnp.mean((x @ params["kernel"] + params["bias"][None] - y) ** 2)


def optimizers():
    """Every function in optax that makes a whole optimizer from a rate."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if inspect.isfunction(make) and not name.startswith(("_", "scale_by")):
                arguments = inspect.signature(make).parameters
                if "learning_rate" in arguments or "max_learning_rate" in arguments:
                    yield name, make


c = optax.contrib
SETTINGS = {  # For those that a rate of 0.01 alone does not suit.
    "adadelta": lambda make: make(3.0),
    "adafactor": lambda make: make(0.05, momentum=0.9),
    "adagrad": lambda make: make(3.0),
    "cocob": lambda make: make(),
    "dadapt_adamw": lambda make: make(optax.linear_schedule(1, 0, 1200)),
    "dog": lambda make: make(),
    "dowg": lambda make: make(),
    "dpsgd": lambda make: make(1.0, 1.0, 0.0, key=0, momentum=0.9),
    "lars": lambda make: make(2.0),
    "lion": lambda make: make(0.002),
    "signum": lambda make: make(0.002),
    "momo": lambda make: make(),
    "noisy_sgd": lambda make: make(3.0, 1e-9, key=0),
    "novograd": lambda make: make(0.03),
    "optimistic_gradient_descent": lambda make: make(3.0),
    "polyak_sgd": lambda make: make(3.0),
    "prodigy": lambda make: make(),
    "schedule_free": lambda make: make(optax.sgd(1.0), 1.0),
    "schedule_free_sgd": lambda make: make(3.0),
    "sgd": lambda make: make(1.0, 0.9),
    "simplified_ademamix": lambda make: make(optax.linear_schedule(1e-3, 0, 1200)),
    "sm3": lambda make: make(0.1),
}
STOCK = {k: functools.partial(SETTINGS.get(k, lambda f: f(0.01)), f) for k, f in optimizers()} | {
    "mechanize": lambda: c.mechanize(optax.adam(1.0)),
    "sam": lambda: c.sam(optax.adam(0.01), optax.chain(c.normalize(), optax.sgd(0.01))),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.01), 2),
}


def final_loss(name, tx, steps=1200):
    def step(carry, i):
        params, state = carry
        whole = name in ("lbfgs", "rprop")
        fn = loss if whole else functools.partial(loss, rows=i % 8 * 128 + jnp.arange(128))
        value, grads = jax.value_and_grad(fn)(params)
        extra = {"value": value, "grad": grads, "value_fn": fn, "obj_fn": fn}
        extra = {k: extra[k] for k in EXTRA.get(name, ())}
        grads = jax.tree.map(lambda g: g[None], grads) if name == "dpsgd" else grads
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    start = optax.tree.scale(0.1, h.tree(0, shapes=SHAPES))
    run = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), jnp.arange(steps))[0][0])
    return float(loss(run(start))) / float(loss(start))


EXTRA = {"lbfgs": ("value", "grad", "value_fn"), "sophia": ("obj_fn",)}
EXTRA |= dict.fromkeys(["momo", "momo_adam", "polyak_sgd"], ("value",))


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_every_optimizer_in_optax_trains_as_in_float32_or_is_refused(name):
    if name in ("cocob", "madgrad"):
        with pytest.raises(ValueError, match="computes the weights themselves from its sums"):
            final_loss(name, ox.compact_state(STOCK[name]()))
        return
    with jax.numpy_rank_promotion("allow"):
        exact, compact = (
            final_loss(name, f(STOCK[name]())) for f in (lambda x: x, ox.compact_state)
        )
    assert exact < 0.5
    assert compact == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.rmsprop(0.1, centered=True), "cannot hold centred RMSProp"),
        (optax.rmsprop(0.1, centered=True, bias_correction=True), "cannot hold centred RMSProp"),
        (ox.lazy(optax.adam(0.1)), "Put it inside lazy"),
        (ox.deferred_adam(0.1), "cannot hold deferred"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(inner, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(ox.compact_state(inner).init, h.tree(0, shapes=SHAPES))


def bytes_a_parameter(tx, shape=(512, 256), dtype="float32"):
    state = jax.eval_shape(ox.compact_state(tx).init, {"w": jax.ShapeDtypeStruct(shape, dtype)})
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / np.prod(shape)


class ShampooState(NamedTuple):
    left: object
    anchor: object
    momentum: object


def own_rule(params):
    left = jax.tree.map(lambda w: jnp.eye(len(w)), params)
    return ShampooState(left, optax.tree.scale(1.0, params), optax.tree.zeros_like(params))


@pytest.mark.parametrize(
    ("tx", "compacted", "exact"),
    [
        (optax.lion(0.1), 1, 0),
        (optax.adabelief(0.1), 2, 0),
        (optax.adan(0.1), 4, 0),
        (ox.adam(), 2, 0),
        (ox.adam(state_dtype=jnp.int8), 2, 0),
        (ox.compact_state(optax.adam(0.1)), 2, 0),
        (c.schedule_free_adamw(), 1, 1),
        (c.prodigy(), 3, 1),
        (optax.MultiSteps(optax.lion(0.1), 2), 1, 1),
        (optax.chain(optax.lion(0.1), optax.ema(0.9), optax.apply_every()), 1, 2),
        (ox.accumulate(ox.average_weights(ox.lookahead(optax.lion(0.1)), 0.9), 2), 1, 3),
        (optax.GradientTransformation(own_rule, None), 1, 2),
        (optax.GradientTransformation(jax.jit(own_rule), None), 1, 2),
    ],
)
def test_moments_take_one_byte_and_all_else_keeps_four(tx, compacted, exact):
    assert 0 <= bytes_a_parameter(tx, (256, 256)) - compacted - 4 * exact < 0.07


def test_other_shapes_and_types():
    lion = optax.lion(0.1)
    assert bytes_a_parameter(ox.master_weights(lion), dtype="bfloat16") == pytest.approx(5, 0.01)
    assert bytes_a_parameter(lion, (10_000,)) == pytest.approx(2, 0.01)
    assert bytes_a_parameter(lion, (50, 50), "bfloat16") == pytest.approx(4, 0.01)
    assert bytes_a_parameter(lion, dtype="complex64") == pytest.approx(8, 0.01)


def moments(tx, grads):
    def step(state, g):
        return tx.update(g, state)[1], None

    return jax.jit(lambda grads: jax.lax.scan(step, tx.init(grads[0]), grads)[0])(grads)


@pytest.mark.parametrize("shape", [(64, 64), (4096,)])
@pytest.mark.parametrize("b2", [0.999, 0.9999])
@pytest.mark.slow
def test_slow_averages_are_unbiased_over_10000_steps(b2, shape):
    grads = np.random.default_rng(0).standard_normal((10_000, *shape), "float32") + 0.3
    state = moments(ox.compact_state(optax.scale_by_adam(b2=b2)), grads).inner_state
    ages = np.arange(len(grads))[::-1]
    for field, rate, x in ((state.mu, 0.9, grads), (state.nu, b2, grads**2)):
        ours, exact = (
            np.float64(decoded(field)),
            np.tensordot((1 - rate) * rate**ages, x, 1),
        )
        assert ours.mean() == pytest.approx(exact.mean(), rel=0.01)
    assert (ours / exact).std() < 0.25


@pytest.mark.parametrize(
    "start",
    [
        jnp.zeros_like,
        lambda w: jnp.full_like(w, -0.1),
        lambda w: jax.lax.broadcasted_iota("float32", w.shape, 1) - 9,
    ],
)
def test_the_first_state_is_kept_with_or_without_jit(start):
    rule = optax.GradientTransformation(lambda w: optax.TraceState(start(w)), None)
    tx, w = ox.compact_state(rule), jnp.ones((64, 64))
    for init in (tx.init, jax.jit(tx.init)):
        trace = init(w).inner_state.trace
        assert trace.codes.dtype == jnp.int8
        h.assert_close(decoded(trace), rule.init(w).trace, 1 / 16)


def test_a_small_second_moment_never_becomes_zero():
    g, tx = (
        jnp.full((64, 64), 1e-9).at[:, 0].set(1.0),
        ox.compact_state(optax.scale_by_adam(eps=1e-30)),
    )
    assert (decoded(moments(tx, jnp.stack([g] * 3)).inner_state.nu) > 0).all()


def test_our_own_rules_get_the_state_of_state_dtype():
    params, grads = h.tree(0, shapes=SHAPES), [h.tree(i, shapes=SHAPES) for i in range(3)]
    for make in (ox.adam, ox.adamax, ox.adagrad):
        wrapped, own = ox.compact_state(make(0.1)), make(0.1, state_dtype=jnp.int8)
        (a, state), b = h.run(wrapped, params, grads), h.run(own, params, grads)
        chex.assert_trees_all_equal((a, state.inner_state), b, strict=True)


@pytest.mark.parametrize(
    "tx",
    [
        ox.skip_nonfinite(ox.stochastic_rounding(ox.compact_state(optax.adagrad(0.1)))),
        ox.compact_state(ox.skip_nonfinite(optax.adagrad(0.1))),
        ox.compact_state(optax.apply_if_finite(optax.adagrad(0.1), 9)),
    ],
)
def test_a_skipped_step_leaves_no_trace_on_either_side(tx):
    params, good = h.tree(0, shapes=SHAPES), [h.tree(i, shapes=SHAPES) for i in range(3)]
    bad = good[0] | {"bias": good[0]["bias"] * jnp.inf}
    chex.assert_trees_all_equal(*(h.run(tx, params, g)[0] for g in (good, [bad, *good])))


def test_a_rule_with_a_side_effect_runs_once():
    calls = []

    def update(grads, state, params=None):
        jax.debug.callback(lambda: calls.append(1))
        return grads, grads

    tx = ox.compact_state(optax.GradientTransformation(optax.tree.zeros_like, update))
    h.run(tx, w := jnp.ones((64, 64)), [w])
    jax.effects_barrier()
    assert calls == [1]


def test_under_lazy_the_rows_get_the_dense_result_and_the_rest_stay():
    tx, w, ids = ox.compact_state(optax.adam(0.1)), {"t": jnp.zeros((128, 64))}, [90, 3, 17]
    values = np.random.default_rng(0).normal(size=(3, 3, 64)).astype("float32")
    grads = [{"t": ox.IndexedSlices(ids, x, (128, 64))} for x in values]
    (ours, state), (dense, _) = h.run(ox.lazy(tx), w, grads), h.run(tx, w, h.densify(grads))
    h.assert_close(ours, dense)
    assert np.flatnonzero(optax.tree.get(state, "nu").codes["t"].any(1)).tolist() == sorted(ids)


@pytest.mark.parametrize(
    "make", [optax.adam, optax.adagrad, functools.partial(optax.sgd, momentum=0.9)]
)
def test_an_export_is_decoded_and_an_import_encoded(make):
    w, grads = h.tree(0, shapes=SHAPES), [h.tree(i, shapes=SHAPES) for i in range(3)]
    small = ox.compact_state(wide := make(0.1))
    exact, ours = (
        export_state(h.run(tx, w, grads)[1], w, "torch", transpose=False) for tx in (wide, small)
    )
    for k, x in exact.items():
        assert np.linalg.norm(ours[k] - x) <= 0.1 * np.linalg.norm(x) or k.endswith("step")
    imported = import_state(ours, small.init(w), w, "torch", transpose=False, step=3)
    chex.assert_trees_all_equal_shapes_and_dtypes(imported, small.init(w))
    h.assert_close(export_state(imported, w, "torch", transpose=False), ours, 1 / 16, 1e-5)


@pytest.mark.parametrize("shape", [(80, 64), (64, 80)])
@pytest.mark.parametrize("was_compact", [True, False])
def test_a_grown_or_float32_run_of_stock_adam_goes_on(shape, was_compact):
    tx, w = ox.compact_state(adam := optax.adam(1.0)), {"w": jnp.ones((64, 64))}
    saved = export_state(h.run(tx if was_compact else adam, w, [w] * 50)[1], w, "optaxx")
    grown = {"w": jnp.ones(shape)}
    with pytest.warns(UserWarning, match="resized"):
        state = import_state(saved, tx.init(grown), grown, "optaxx", strict=False)
    step = -jax.jit(tx.update)(grown, state, grown)[0]["w"]
    h.assert_close(step[:64, :64].mean(), 1, 0.05)
    h.assert_close(step[-1, -1], 0.1, 0.1)


def test_summary_shows_what_was_compacted():
    table = ox.summary(ox.compact_state(c.prodigy()), h.tree(0, shapes=SHAPES)).splitlines()
    assert [line.split("  ")[-1].strip() for line in table[:3]] == [
        "int8",
        "-",
        "exp_avg, exp_avg_sq, grad_sum",
    ]


def test_injected_settings_stay_within_reach_whatever_the_weights_are_called():
    tx = ox.compact_state(optax.inject_hyperparams(optax.adam)(0.5))
    assert tx.init({"b1": jnp.ones(2)}).inner_state.hyperparams["learning_rate"] == 0.5


def test_it_cannot_be_differentiated():
    tx, w = ox.compact_state(optax.adam(0.1)), jnp.ones((64, 64))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(lambda g: tx.update(g, tx.init(w))[0].sum()), w)


def test_a_float64_setting_may_widen_the_state_for_a_step(x64):
    weights = jnp.ones((64, 64), "float32")
    plain = h.run(ox.compact_state(optax.adam(0.1, b1=0.9)), weights, [weights] * 2)
    wide = h.run(ox.compact_state(optax.adam(0.1, b1=np.float64(0.9))), weights, [weights] * 2)
    h.assert_close(wide[0], plain[0], rtol=1e-4)


def test_adafactors_state_has_the_dtypes_that_were_released():
    """They depend on what Adafactor does with weights that are twice as wide."""
    shapes = {"bias": (4096,), "kernel": (128, 4096), "narrow": (5000, 32), "table": (5000, 64)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    state = jax.eval_shape(ox.compact_state(optax.scale_by_factored_rms()).init, params).inner_state
    assert state.v_col.codes["kernel"].dtype == jnp.bfloat16
    assert state.v.codes["narrow"].dtype == jnp.int8
    assert state.v.codes["table"].dtype == jnp.float32
