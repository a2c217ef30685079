"""A jitted step that leaves out a call raises, and no right step does."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.jaxprs

W = {"table": jnp.ones((8, 4)), "head": jnp.ones(4), "temperature": jnp.ones(())}
IDS = jnp.array([1, 2])
SCALED = ox.dynamic_loss_scale(ox.adam())
DEFERRED = ox.deferred_adam()


def loss(w, ids):
    return jnp.sin(w["table"][ids] @ w["head"] * w["temperature"]).mean()


def scaled(state):
    return lambda w, ids: ox.scale_loss(loss(w, ids), state)


def sparse_grad(fn):
    return lambda *args: ox.sparse_value_and_grad(fn, "table")(*args)[1]


def in_microbatches(fn):
    return lambda w, ids: ox.microbatch_mean(lambda x: jax.grad(fn)(w, x), ids[:, None])


GRADS = {
    "dense": jax.grad,
    "sparse": sparse_grad,
    "microbatches": in_microbatches,
    "in an inner jit": lambda fn: jax.jit(jax.grad(fn)),
    "of a rematerialised loss": lambda fn: jax.grad(jax.checkpoint(fn)),
}


def trace(step, tx, *args):
    return jax.make_jaxpr(step)(W, tx.init(W), *args)


@pytest.mark.parametrize("grad", GRADS)
@pytest.mark.parametrize(
    "tx",
    [
        SCALED,
        ox.train_only(ox.master_weights(SCALED), "table|temperature"),
        ox.recipes.deberta(10, fp16=True),
        ox.recipes.popart("adam", loss_scaling=128),
    ],
)
def test_a_loss_must_be_scaled(tx, grad):
    trace(lambda w, s, ids: tx.update(GRADS[grad](scaled(s))(w, ids), s, w), tx, IDS)
    with pytest.raises(ValueError, match="scale_loss"):
        trace(lambda w, s, ids: tx.update(GRADS[grad](loss)(w, ids), s, w), tx, IDS)


@pytest.mark.parametrize(
    "grad",
    [
        lambda w, target: jax.grad(lambda w: ((w["head"] - target) ** 2).sum())(w),
        lambda w, target: jax.grad(lambda w: w["head"].sum())(w),
        lambda w, target: optax.tree.scale(2.0, w),
    ],
    ids=["a target of the gradient's shape", "a linear loss", "by hand"],
)
def test_other_unscaled_gradients_are_seen(grad):
    with pytest.raises(ValueError, match="scale_loss"):
        trace(lambda w, s, target: SCALED.update(grad(w, target), s, w), SCALED, jnp.ones(4))


def by_metrics(w, state, _):
    grads = optax.tree.scale(ox.metrics(state)["loss_scale"], jax.grad(loss)(w, IDS))
    return SCALED.update(grads, state, w)


def with_the_scale_as_an_argument(w, state, given):
    return SCALED.update(jax.grad(lambda w: loss(w, IDS) * given["temperature"])(w), state, w)


def from_another_jit_and_masked(w, state, given):
    grads = jax.tree.map(
        lambda g, w: g * (w != 0), given | {"temperature": None}, w | {"temperature": None}
    )
    return SCALED.update(grads, state, w)


def from_a_scaled_cotangent(w, state, given):
    _, backward = jax.vjp(lambda w: jnp.sin(w["head"]), w)
    return SCALED.update(backward(given["head"])[0], state, w)


def inside_a_cond(w, state, _):
    grads = jax.grad(scaled(state))(w, IDS)
    return jax.lax.cond(
        w["temperature"] > 0, functools.partial(SCALED.update, grads), lambda s: (w, s), state
    )


def inside_a_jit(w, state, _):
    return jax.jit(SCALED.update)(jax.grad(scaled(state))(w, IDS), state, w)


def from_a_copy_of_the_state(w, state, _):
    return SCALED.update(jax.grad(scaled(state))(w, IDS), jax.tree.map(jnp.copy, state), w)


def twice(w, state, _):
    for _ in range(2):
        w, state = h.stepper(SCALED)(w, state, jax.grad(scaled(state))(w, IDS))


def for_an_ensemble(w, state, _):
    step = jax.vmap(lambda w, s: SCALED.update(jax.grad(scaled(s))(w, IDS), s, w))
    return step(*h.stack([(w, state)] * 2))


@pytest.mark.parametrize(
    "step",
    [
        by_metrics,
        with_the_scale_as_an_argument,
        from_another_jit_and_masked,
        from_a_scaled_cotangent,
        inside_a_cond,
        inside_a_jit,
        from_a_copy_of_the_state,
        twice,
        for_an_ensemble,
    ],
)
def test_a_loss_may_be_scaled_in_other_ways(step):
    assert trace(step, SCALED, W).eqns


@pytest.mark.parametrize(
    "tx",
    [
        ox.recipes.popart("sgd", loss_scaling=128),
        ox.dynamic_loss_scale(ox.sgd(0.1), init_scale=128, min_scale=128, max_scale=128),
    ],
)
def test_a_fixed_scale_may_be_written_as_a_number(tx):
    assert trace(lambda w, s: tx.update(jax.grad(lambda w: 128 * loss(w, IDS))(w), s, w), tx).eqns


@pytest.mark.parametrize(("tx", "call"), [(SCALED, "scale_loss"), (DEFERRED, "catch_up")])
def test_a_slip_is_seen_through_flax(tx, call):
    @jax.jit
    def linen_step(state, ids):
        return state.apply_gradients(grads=sparse_grad(loss)(state.params, ids))

    @nnx.jit
    def nnx_step(model, optimizer, ids):
        graph, params = nnx.split(model)
        grad = ox.sparse_value_and_grad(lambda p: jnp.sin(nnx.merge(graph, p)(ids)).sum(), True)
        optimizer.update(model, grad(params)[1])

    with pytest.raises(ValueError, match=call):
        linen_step(TrainState.create(apply_fn=None, params=W, tx=tx), IDS)
    model = nnx.Embed(8, 4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=call):
        nnx_step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), IDS)


def deferred_step(tx, w, state, ids):
    return tx.update(sparse_grad(scaled(state))(w, ids), state, w)


@pytest.mark.parametrize(
    "tx",
    [
        DEFERRED,
        ox.dynamic_loss_scale(ox.param_groups(ox.deferred_momentum, [], learning_rate=0.1)),
    ],
)
def test_rows_must_be_caught_up_before_the_lookup(tx):
    step = functools.partial(deferred_step, tx)

    def keeps_the_old_weights(w, state, ids):
        return step(w, ox.catch_up(w, state, {"table": ids})[1], ids)

    for wrong in step, keeps_the_old_weights:
        with pytest.raises(ValueError, match=r"'table'.*catch_up"):
            trace(wrong, tx, IDS)
    trace(lambda w, s, ids: step(*ox.catch_up(w, s, {"table": ids}), ids), tx, IDS)


def test_catch_up_may_be_called_around_the_step():
    def step(*args):
        return jax.jit(functools.partial(deferred_step, DEFERRED))(*args)

    def around(w, state, ids):
        return step(*ox.catch_up(w, state, {"table": ids}), ids)

    assert trace(around, DEFERRED, IDS).eqns
    assert ox.metrics(around(W, DEFERRED.init(W), IDS)[1])["stale_rows"] == 0


def in_groups(table, others):
    labels = {"table": "table", "head": "others", "temperature": "others"}
    return optax.partition({"table": table, "others": others}, labels)


LAZY = ox.lazy(ox.adam())


@pytest.mark.parametrize(
    ("tx", "grad"),
    [
        (LAZY, jax.grad),
        (in_groups(LAZY, ox.adam()), jax.grad),
        (optax.chain(ox.add_decay(0.1), LAZY), sparse_grad),
        (ox.per_layer(LAZY, "table"), sparse_grad),
    ],
)
def test_lazy_needs_a_sparse_gradient(tx, grad):
    with pytest.raises(ValueError, match="would step every row"):
        trace(lambda w, s, ids: tx.update(grad(loss)(w, ids), s, w), tx, IDS)


@pytest.mark.parametrize(
    "tx", [in_groups(LAZY, LAZY), ox.train_only(LAZY, "head"), ox.per_layer(LAZY, "head")]
)
def test_lazy_may_have_no_table_in_its_group(tx):
    assert trace(lambda w, s, ids: tx.update(sparse_grad(loss)(w, ids), s, w), tx, IDS).eqns


def test_lazy_takes_a_step_on_which_the_table_has_no_gradient():
    assert LAZY.update(W | {"table": None}, LAZY.init(W), W)[0]["table"] is None
