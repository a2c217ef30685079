"""A step in the backward pass, under FSDP."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import optaxx as ox
from tests import helpers as h
from tests.layered_models import stack

pytestmark = pytest.mark.jaxprs
RULES = {
    "adamw": ox.adamw(0.01, eps=1e-3),
    "muon": ox.muon(0.01, eps=1e-3),
    "int8": ox.adam(0.01, eps=1e-3, state_dtype=jnp.int8),
    "stock": optax.lamb(0.01, eps=1e-3),
}
SPECS = {"layers": {"bias": P(), "kernel": P(None, "data", "model")}, "head": P("data")}


def loss(params, x):
    def product(x, w):
        is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
        return jnp.dot(x, w, out_sharding=P("data") if is_explicit else None)

    @jax.checkpoint
    def layer(x, w):
        return x + jnp.tanh(product(x, w["kernel"]) + w["bias"][None]), None

    x, _ = jax.lax.scan(layer, x, params["layers"])
    return jnp.mean(product(x, params["head"]) ** 2)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("clips", [False, True])
def test_gives_the_result_of_one_device_and_keeps_every_sharding(name, clips, mesh):
    params = {"layers": stack(0, depth=16, width=64), "head": jnp.ones(64) / 64}
    x = h.tree(1, shapes={"x": (8, 64)})["x"]
    tx = ox.per_layer(RULES[name], "layers")
    if clips:
        tx = ox.skip_spikes(optax.chain(ox.clip_by_global_norm(0.1), tx))
    step = ox.step_in_backward(loss, tx)
    expected, _, _, expected_norm = jax.jit(step)(params, tx.init(params), x)

    with jax.set_mesh(mesh):
        params, x = jax.device_put((params, x), (SPECS, P("data")))
        start = params, tx.init(params)
        program = h.compiled(step, *start, x, donate=())
        *end, _, norm = program(*start, x)
    # In int8, a sum in another order may round a few moments the other way.
    h.assert_close(
        (end[0], norm), (expected, expected_norm), 1e-4, 2e-3 if name == "int8" else 1e-5
    )
    for old, new in zip(jax.tree.leaves(start), jax.tree.leaves(end), strict=True):
        if old.ndim == 3:
            assert new.sharding.is_equivalent_to(params["layers"]["kernel"].sharding, 3)
            assert old.sharding.is_equivalent_to(new.sharding, 3)
    assert "[16,64,64]" not in program.as_text().partition("\n")[2]  # No device has a whole stack.


def test_inside_shard_map_with_a_guard_and_a_clip():
    def mean_loss(params, x):
        return jax.lax.pmean(loss(params, x), "data")

    params, x = {"layers": stack(0), "head": jnp.ones(8)}, h.tree(1, shapes={"x": (8, 8)})["x"]
    rule = ox.per_layer(ox.sgd(0.1, 0.9), "layers")
    tx = ox.dynamic_loss_scale(optax.chain(ox.clip_by_global_norm(0.1), rule))
    expected = jax.jit(ox.train_step(loss, tx))(params, tx.init(params), x)
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        step = ox.step_in_backward(mean_loss, tx)
        step = jax.shard_map(step, in_specs=(P(), P(), P("data")), out_specs=P())
        actual = jax.jit(step)(params, tx.init(params), jax.device_put(x, P("data")))
    h.assert_close(actual, expected, 1e-4)
