"""A step in the backward pass is the ordinary step, in less memory."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from benchmarks import transformer
from tests import helpers as h
from tests import layered_models as models
from tests.layered_models import MODELS, X
from tests.table import with_small_int8

pytestmark = pytest.mark.jaxprs
RULE = ox.adamw(0.01, eps=1e-3, weight_decay=0.1)


@pytest.fixture(autouse=True)
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def ordinary(loss, tx, max_norm):
    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss)(params, *args)
        grads = optax.tree.cast(grads, jnp.float32)
        norm = optax.tree.norm(grads)
        if max_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1, max_norm / norm), grads)
        return *h.stepper(tx)(params, state, grads), value, norm

    return step


def three_steps(step, tx, params):
    step = jax.jit(step)
    state = tx.init(params)
    for scale in 1, 2, 3:
        params, state, *results = step(params, state, X / scale)
    return params, state, results


def assert_is_the_ordinary_step(params, loss, tx, max_norm):
    expected = three_steps(ordinary(loss, tx, max_norm), tx, params)
    actual = three_steps(ox.step_in_backward(loss, tx, max_norm=max_norm), tx, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    h.assert_close(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_any_scanned_model(name, max_norm):
    params, loss = MODELS[name]()
    assert_is_the_ordinary_step(params, loss, ox.per_layer(RULE, "layers"), max_norm)


RULES = {
    "stock lamb": optax.lamb(0.01, eps=1e-3),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "muon": ox.muon(optax.linear_schedule(0.01, 0.001, 3), eps=1e-3),
    "lookahead": ox.lookahead(RULE, sync_period=2),
    "groups": ox.param_groups(ox.sgd, [{"mask": "bias", "lr_scale": 2}], learning_rate=0.01),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("model", ["remat", "encoder and equal decoder"])
def test_any_rule(name, model):
    params, loss = MODELS[model]()
    assert_is_the_ordinary_step(params, loss, ox.per_layer(RULES[name], "layers"), 0.05)


@pytest.mark.parametrize("model", ["remat", "encoder and equal decoder"])
@pytest.mark.parametrize(
    "rule",
    [
        ox.master_weights(with_small_int8(ox.adam(0.01, state_dtype="int8")), bits=24),
        ox.stochastic_rounding(with_small_int8(ox.compact_state(optax.lion(0.001)))),
    ],
    ids=["24 bits", "compact"],
)
def test_rounding_has_the_same_noise(rule, model):
    params, wide_loss = MODELS[model]()

    def loss(params, x):
        return wide_loss(optax.tree.cast(params, jnp.float32), x)

    params = optax.tree.cast(params, jnp.bfloat16)
    assert_is_the_ordinary_step(params, loss, ox.per_layer(rule, "layers"), None)


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_with_a_clip_a_step_that_is_not_finite_leaves_no_trace(bad):
    params, loss = MODELS["encoder and equal decoder"]()
    tx = ox.per_layer(RULE, "layers", rest=optax.adam(0.1))
    step = jax.jit(ox.step_in_backward(loss, tx, max_norm=jnp.inf))
    before = step(params, tx.init(params), X)[:2]
    *after, _, norm = step(*before, X.at[0, 0].set(bad))
    assert not jnp.isfinite(norm)
    chex.assert_trees_all_equal(tuple(after), before)
    assert ox.metrics(after[1])["step"] == 1


def test_an_auxiliary_output_and_keywords():
    params, loss = MODELS["scan"]()
    tx = ox.per_layer(RULE, "layers")

    def with_aux(params, *, x):
        return loss(params, x), {"old": params["layers"]["bias"]}

    step = jax.jit(ox.step_in_backward(with_aux, tx, has_aux=True))
    _, _, (value, aux), _ = step(params, tx.init(params), x=X)
    h.assert_close((value, aux), with_aux(params, x=X))


def test_frozen_weights_may_be_a_further_argument():
    def loss(trained, x, frozen):
        def layer(x, weights):
            base, adapter = weights
            return jnp.tanh(x @ (base + adapter)), None

        return jax.lax.scan(layer, x, (frozen, trained["layers"]))[0].sum()

    frozen = jax.random.normal(jax.random.key(0), (3, X.shape[1], X.shape[1]))
    trained = {"layers": jnp.zeros_like(frozen)}
    tx = ox.per_layer(RULE, "layers")
    args = trained, tx.init(trained), X, frozen
    actual = jax.jit(ox.step_in_backward(loss, tx, max_norm=0.05))(*args)
    h.assert_close(actual, ordinary(loss, tx, 0.05)(*args), 1e-4, 1e-5)


def test_a_clip_inside_cannot_span_two_scans_unless_each_is_a_stack_of_its_own():
    params, loss = MODELS["encoder and equal decoder"]()
    rule = optax.chain(ox.clip_by_global_norm(0.01), RULE)
    tx = ox.per_layer(rule, "layers")
    with pytest.raises(ValueError, match=r"'decoder_layers.kernel'.* are in different scans"):
        ox.step_in_backward(loss, tx)(params, tx.init(params), X)
    apart = ox.per_layer(rule, "encoder", rest=ox.per_layer(rule, "decoder"))
    assert_is_the_ordinary_step(params, loss, apart, None)


def _scan(x, w):
    return jax.lax.scan(models.dense_layer, x, w)[0]


REFUSED = {
    "used outside its scan too": lambda w: _scan(X, w).sum() + (X @ w["kernel"][0]).sum(),
    "in more than one scan": lambda w: _scan(_scan(X, w), w).sum(),
    "when that scan is inside another": lambda w: jax.lax.scan(
        lambda x, _: (_scan(x, w), None), X, length=2
    )[0].sum(),
    "inside lax.cond": lambda w: jax.lax.cond(X.sum() > 0, _scan, lambda x, _: x, X, w).sum(),
    "sliced or indexed": lambda w: _scan(X, jax.tree.map(lambda x: x[1:], w)).sum(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_stack_that_cannot_be_stepped_by_layer_is_named_with_the_cause(cause):
    params = {"layers": models.stack(0)}
    tx = ox.per_layer(RULE, "layers")
    step = ox.step_in_backward(lambda params: REFUSED[cause](params["layers"]), tx)
    with pytest.raises(ValueError, match=rf"'layers\.\w+' one layer at a time: .*{cause}"):
        jax.eval_shape(step, params, tx.init(params))


def test_another_state_is_refused():
    params, loss = MODELS["scan"]()
    tx = ox.per_layer(RULE, "layers")
    with pytest.raises(ValueError, match="not that of per_layer"):
        ox.step_in_backward(loss, tx)(params, RULE.init(params), X)
    deeper = params | {"layers": models.stack(0, depth=5)}
    with pytest.raises(ValueError, match="should have shape"):
        ox.step_in_backward(loss, tx)(deeper, tx.init(params), X)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_on_a_cpu_the_scratch_for_24_layers_is_far_less_than_the_weights(max_norm, dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("this XLA converts a whole bfloat16 stack to read or write one layer of it")
    params = transformer.SMALL.shapes(dtype)
    rule = (
        ox.adamw(0.1)
        if dtype == "float32"
        else ox.stochastic_rounding(ox.adamw(0.1, state_dtype="int8"))
    )
    tx = ox.per_layer(rule, "layers")

    def loss(params, ids):
        return transformer.loss(optax.tree.cast(params, jnp.float32), ids)

    step = ox.step_in_backward(loss, tx, max_norm=max_norm)
    program = h.compiled(step, params, jax.eval_shape(tx.init, params), jnp.ones((1, 65), int))
    size = sum(x.size for x in jax.tree.leaves(params))
    assert h.temporaries(program) < 0.35 * jnp.dtype(dtype).itemsize * size
