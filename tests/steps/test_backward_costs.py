"""What the compiler reports of a step in the backward pass, and how long its program is."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxx as ox
from tests import helpers as h

pytestmark = pytest.mark.jaxprs
DEPTH, WIDTH = 80, 128
STACK = jax.ShapeDtypeStruct((DEPTH, WIDTH, WIDTH), jnp.float32)
X = jnp.ones((2, WIDTH))
BY_LAYER = ox.per_layer(ox.adamw(1e-3), "layers")


def guarded(tx):
    chain = optax.chain(ox.clip_by_global_norm(1.0), tx, ox.scale_on_plateau())
    return ox.dynamic_loss_scale(ox.skip_spikes(chain))


@jax.checkpoint
def layer(x, w):
    return jnp.tanh(x @ w), None


def deep(w, x, **options):
    return jax.lax.scan(layer, x, w, **options)[0].sum()


def in_microbatches(w, x):
    def for_each(xs, w):
        return jax.lax.map(lambda x: layer(x, w)[0], xs), None

    return jax.lax.scan(for_each, jnp.stack([x, 2 * x]), w)[0].sum()


MODELS = {
    "plain": lambda w, x: (deep(w, x), 0),
    "unroll=3": lambda w, x: (deep(w, x, unroll=3), 0),
    "unroll=4": lambda w, x: (deep(w, x, unroll=4), 0),
    "cast": lambda w, x: (deep(w.astype(jnp.float16), x), 0),
    "microbatches": lambda w, x: (in_microbatches(w, x), 0),
    "a penalty": lambda w, x: (deep(w, x) + (w**2).sum(), 0),
    "the weights' norm": lambda w, x: (deep(w, x), jnp.linalg.norm(w.ravel())),
    "each layer's largest weight": lambda w, x: (deep(w, x), abs(w).max((1, 2))),
    "whether all are finite": lambda w, x: (deep(w, x), jnp.isfinite(w).all()),
    "one layer": lambda w, x: (deep(w, x), w[3]),
    "another forward pass": lambda w, x: (deep(w, x), deep(w, 2 * x)),
    "a read that the backward pass needs last": lambda w, x: (
        deep(w, jnp.sin(x @ jax.lax.stop_gradient(w[0]))),
        0,
    ),
}


@pytest.mark.parametrize("tx", [BY_LAYER, guarded(BY_LAYER)], ids=["one pass", "two passes"])
@pytest.mark.parametrize("name", MODELS)
def test_the_scratch_is_far_less_than_one_stack(name, tx):
    params = {"layers": STACK, "x": X}
    step = ox.step_in_backward(lambda p: MODELS[name](p["layers"], p["x"]), tx, has_aux=True)
    program = h.compiled(step, params, jax.eval_shape(tx.init, params))
    assert h.temporaries(program) < 0.3 * 4 * STACK.size  # A stack of booleans is a quarter.


@pytest.mark.parametrize(("tx", "loops"), [(BY_LAYER, 2), (guarded(BY_LAYER), 3)])
def test_all_the_guards_and_the_clip_share_one_further_pass(tx, loops):
    params = {"layers": STACK}
    step = ox.step_in_backward(lambda p: deep(p["layers"], X), tx)
    program = h.compiled(step, params, jax.eval_shape(tx.init, params))
    assert program.as_text().count(" while(") == loops


def test_a_clip_does_not_hold_the_gradient_of_layers_in_a_list():
    def loss(params):
        x = X
        for w in params:
            x, _ = layer(x, w)
        return x.sum()

    params = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)] * 16
    tx = optax.chain(ox.clip_by_global_norm(1.0), ox.sgd(0.1))
    state = jax.eval_shape(tx.init, params)
    ours, ordinary = (
        h.temporaries(h.compiled(build(loss, tx), params, state))
        for build in (ox.step_in_backward, ox.train_step)
    )
    assert ours < 0.5 * ordinary


def test_the_program_grows_in_proportion_to_the_number_of_scans():
    def length(scans):
        def loss(params):
            x = X
            for w in params["layers"]:
                x, _ = jax.lax.scan(layer, x, w)
            return x.sum()

        params, tx = {"layers": [STACK] * scans}, guarded(BY_LAYER)
        jaxpr = jax.make_jaxpr(ox.step_in_backward(loss, tx))(
            params, jax.eval_shape(tx.init, params)
        )
        return str(jaxpr).count(" = ")

    assert length(12) < 4.2 * length(3)
