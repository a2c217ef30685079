"""`step_in_backward` takes the chains of `train_step`, and gives its result and its state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxx as ox
from tests import helpers as h
from tests import layered_models as models
from tests.layered_models import MODELS, X

pytestmark = pytest.mark.jaxprs
RULE = ox.adamw(0.01, eps=1e-3, weight_decay=0.1)
BY_LAYER = ox.per_layer(RULE, "layers")
CLIP = ox.clip_by_global_norm(0.05)
PLATEAU = ox.scale_on_plateau(0, 0.5)
# A usual batch, an overflow, a spike and two more usual ones.
BATCHES = X, X.at[0, 0].set(jnp.inf), 1e3 * X, X / 2, X


def run(build, loss, tx, params, state=None, batches=BATCHES, **options):
    step = jax.jit(build(loss, tx, **options))
    state = tx.init(params) if state is None else state
    history = []
    for x in batches:
        params, state, *results = step(params, state, x)
        history.append((params, state, ox.metrics(state), results))
        if "plateau_scale" in ox.metrics(state):
            state = PLATEAU.report(state, 1.0)
    return jax.tree.map(lambda x: np.nan_to_num(x, nan=-7, posinf=-7), jax.device_get(history))


def assert_is_the_train_step(*args, **options):
    actual = run(ox.step_in_backward, *args, **options)
    expected = run(ox.train_step, *args, **options)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    h.assert_close(actual, expected, 1e-4, 1e-5)
    return actual[-1]


def everything(rule):
    guarded = ox.skip_spikes(optax.chain(CLIP, rule, PLATEAU), history=5)
    return ox.train_only(ox.dynamic_loss_scale(guarded, growth_interval=2), "kernel|first")


CHAINS = {
    "all the links": everything,
    "skip_nonfinite": ox.skip_nonfinite,
    "skip_spikes": lambda rule: ox.skip_spikes(rule, history=5),
    "stock links": lambda rule: ox.skip_nonfinite(
        optax.chain(optax.clip_by_global_norm(0.05), optax.clip(0.01), rule, optax.ema(0.5))
    ),
    "lookahead": lambda rule: ox.skip_nonfinite(ox.lookahead(rule, sync_period=2)),
    "an average and leaf norms": lambda rule: ox.track_leaf_norms(
        ox.skip_nonfinite(ox.average_weights(rule, 0.5))
    ),
}


@pytest.mark.parametrize("model", ["remat", "encoder and equal decoder"])
@pytest.mark.parametrize("chain", CHAINS)
def test_links_around_per_layer(chain, model):
    params, loss = MODELS[model]()
    assert_is_the_train_step(loss, CHAINS[chain](BY_LAYER), params)


def test_those_batches_make_every_link_act():
    params, loss = MODELS["remat"]()
    *_, metrics, _ = run(ox.step_in_backward, loss, everything(BY_LAYER), params)[-1]
    assert (metrics["skipped_steps"], metrics["skipped_spikes"], metrics["step"]) == (1, 1, 3)
    assert metrics["plateau_scale"] < 1 and metrics["grad_norm"] > 0.05


def in_a_list():
    params = models.with_ends(
        layers=[jax.tree.map(lambda x: x[0], models.stack(i)) for i in (0, 1)]
    )

    def loss(params, x):
        x = x @ params["first"]
        for w in params["layers"]:
            x, _ = jax.checkpoint(models.dense_layer)(x, w)
        return jnp.mean((x @ params["last"]) ** 2)

    return params, loss


@pytest.mark.parametrize("chain", CHAINS)
def test_layers_in_a_list(chain):
    params, loss = in_a_list()
    assert_is_the_train_step(loss, CHAINS[chain](ox.lamb(0.01, eps=1e-3)), params)


@pytest.mark.parametrize("wrap", [ox.stochastic_rounding, ox.master_weights])
def test_half_weights_with_a_plateau(wrap):
    params, loss = MODELS["remat"]()
    tx = ox.skip_nonfinite(wrap(optax.chain(ox.per_layer(ox.sgd(0.01), "layers"), PLATEAU)))
    assert_is_the_train_step(
        lambda p, x: loss(optax.tree.cast(p, jnp.float32), x),
        tx,
        optax.tree.cast(params, jnp.bfloat16),
        batches=BATCHES[:2] + BATCHES[3:],
    )


@pytest.mark.parametrize("rule", [ox.lazy(ox.adam(0.1)), ox.deferred_adam(0.1)])
def test_a_sparse_table_outside_the_stack(rule):
    params = {"layers": models.stack(0), **h.tree(shapes={"table": (50, models.WIDTH)})}

    def loss(params, ids):
        return jax.lax.scan(models.dense_layer, params["table"][ids], params["layers"])[0].sum()

    tx = ox.dynamic_loss_scale(optax.chain(CLIP, ox.per_layer(RULE, "layers", rest=rule)))
    batches = jnp.array([[1, 2, 2], [7, 8, 9], [1, 9, 4]])
    assert_is_the_train_step(loss, tx, params, batches=batches, sparse="table")


@pytest.mark.parametrize("depth", [3, models.WIDTH])
def test_a_rate_for_each_layer(depth):
    params, loss = MODELS["scan"]()
    params["layers"] = models.stack(0, depth)
    groups = [{"mask": "layers", "lr_scale": [i / depth for i in range(depth)]}]
    rule = ox.param_groups(ox.adamw, groups, learning_rate=0.01, eps=1e-3)
    actual = run(ox.step_in_backward, loss, ox.per_layer(rule, "layers"), params, batches=[X, X])
    h.assert_close(actual[-1][0], run(ox.train_step, loss, rule, params, batches=[X, X])[-1][0])


def test_a_leaf_that_is_frozen_inside_counts_in_no_norm():
    params, loss = MODELS["scan"]()
    tx = ox.per_layer(ox.train_only(RULE, "bias"), "layers", rest=optax.set_to_zero())
    norm = jax.jit(ox.step_in_backward(loss, tx, max_norm=0.01))(params, tx.init(params), X)[3]
    h.assert_close(norm, optax.tree.norm(jax.grad(loss)(params, X)["layers"]["bias"]))


@pytest.mark.parametrize("build", [ox.train_step, ox.step_in_backward])
@pytest.mark.parametrize("model", [MODELS["remat"], in_a_list])
def test_state_in_host_memory_stays_there(model, build):
    params, loss = model()
    tx = everything(RULE if model is in_a_list else BY_LAYER)
    host = X.sharding.with_memory_kind("pinned_host")
    actual = run(build, loss, tx, params, jax.device_put(tx.init(params), host))
    h.assert_close(actual, run(build, loss, tx, params))

    step = jax.jit(build(loss, tx), donate_argnums=(0, 1))
    _, state, *_ = step(params, jax.device_put(tx.init(params), host), X)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state)} == {"pinned_host"}


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (ox.accumulate(BY_LAYER, 2), {}, "Leave it out. For microbatches"),
        (optax.MultiSteps(BY_LAYER, 2), {}, "For microbatches"),
        (optax.apply_if_finite(BY_LAYER, 2), {}, "use optaxx.skip_nonfinite"),
        (optax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=2), BY_LAYER), {}, "Move"),
        (ox.dynamic_loss_scale(BY_LAYER), {"max_norm": 1.0}, "Leave max_norm out"),
        (RULE, {}, "'layers.kernel' comes whole out of a scan.* per_layer"),
    ],
)
def test_a_chain_that_cannot_work_is_refused_with_advice(tx, options, message):
    params, loss = MODELS["scan"]()
    params["layers"] = models.stack(0, depth=32)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(ox.step_in_backward(loss, tx, **options), params, tx.init(params), X)


def test_a_link_that_joins_the_leaves_of_a_list_says_that_little_is_saved():
    params, loss = in_a_list()
    tx = optax.flatten(optax.adam(0.01))
    with pytest.warns(UserWarning, match="saves little memory"):
        jax.eval_shape(ox.step_in_backward(loss, tx), params, tx.init(params), X)


@pytest.mark.parametrize("is_scanned", [True, False])
def test_an_effect_of_the_backward_pass_happens_once_or_is_refused(is_scanned):
    @jax.custom_vjp
    def counted(ref, x):
        return x

    def backward(ref, g):
        ref[...] += 1 + 0 * g.sum()
        return None, g

    counted.defvjp(lambda ref, x: (x, ref), backward)

    def loss(params, ref):
        def layer(x, w):
            return models.dense_layer(counted(ref, x), w)

        x = X @ params["first"]
        if is_scanned:
            return jax.lax.scan(layer, x, params["layers"])[0].sum()
        for w in params["layers"]:
            x, _ = layer(x, w)
        return x.sum()

    params, tx = (MODELS["scan"]()[0], BY_LAYER) if is_scanned else (in_a_list()[0], RULE)
    ref = jax.new_ref(0.0)
    jax.jit(ox.step_in_backward(loss, tx))(params, tx.init(params), ref)
    assert ref[...] == (3 if is_scanned else 2)
    with pytest.raises(ValueError, match="side effect"):
        jax.jit(ox.step_in_backward(loss, tx, max_norm=1.0))(params, tx.init(params), ref)


def test_nnx_dropout_in_a_scan_moves_its_counts_on():
    from flax import nnx

    @nnx.split_rngs(splits=3)
    @nnx.vmap
    def make(rngs):
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    graph, params, rest = nnx.split(nnx.Dict(layers=make(nnx.Rngs(0))), nnx.Param, ...)

    def loss(params, x):
        model = nnx.merge(graph, params, rest, copy=True)
        x = nnx.scan(lambda x, f: x + f(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, model.layers
        )
        return jnp.mean(x**2), jax.tree.leaves(nnx.state(model, nnx.RngCount))

    tx = ox.skip_nonfinite(BY_LAYER)
    with jax.numpy_rank_promotion("allow"):
        *_, ((_, counts), _) = assert_is_the_train_step(loss, tx, params, has_aux=True)
    assert counts[0].tolist() == [1, 1, 1]
