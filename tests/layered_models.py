"""Scanned models as people write them. Each gives its parameters, its loss and an input."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from tests import helpers as h

DEPTH, WIDTH = 3, 8
X = jax.random.normal(jax.random.key(1), (4, WIDTH))
KEY = jax.random.key(2)


def stack(seed, depth=DEPTH, width=WIDTH):
    shapes = {"bias": (depth, width), "kernel": (depth, width, width)}
    return jax.tree.map(lambda x: x / width**0.5, h.tree(seed, shapes=shapes))


def dense_layer(x, w):
    return x + jnp.tanh(x @ w["kernel"] + w["bias"][None]), None


def with_ends(**stacks):
    return {**h.tree(9, shapes={"first": (WIDTH, WIDTH), "last": (WIDTH,)}), **stacks}


def by_hand(prepare=lambda w: w, layer=dense_layer, outer=lambda f: f, **options):
    def loss(params, x):
        x, _ = jax.lax.scan(layer, x @ params["first"], prepare(params["layers"]), **options)
        return jnp.mean((x @ params["last"]) ** 2)

    return with_ends(layers=stack(0)), outer(loss)


def with_inputs_for_each_layer():
    """Dropout keys, and a gate that is trained, though it is not among the stacked leaves."""

    def layer(x, inputs):
        w, key, gate = inputs
        y, _ = dense_layer(x, w)
        return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), gate * y, x), y.mean()

    def loss(params, x):
        inputs = params["layers"], jax.random.split(KEY, DEPTH), params["gates"]
        x, means = jax.lax.scan(layer, x @ params["first"], inputs)
        return jnp.mean((x @ params["first"].T) ** 2) + means.sum()  # With tied weights.

    return with_ends(layers=stack(0), gates=jnp.ones(DEPTH)), loss


def encoder_and_decoder(decoder_depth):
    def loss(params, x):
        memory, _ = jax.lax.scan(dense_layer, x @ params["first"], params["encoder_layers"])
        x, _ = jax.lax.scan(lambda x, w: dense_layer(x * memory, w), x, params["decoder_layers"])
        return jnp.mean((x @ params["last"]) ** 2)

    return with_ends(encoder_layers=stack(0), decoder_layers=stack(1, decoder_depth)), loss


def linen(remat):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
            y = nn.Dense(WIDTH, kernel_init=init)(nn.LayerNorm()(x))
            return x + nn.Dropout(0.2, deterministic=False)(nn.gelu(y)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            scanned = nn.scan(
                nn.remat(Block) if remat else Block,
                variable_axes={"params": 0},
                split_rngs={"params": True, "dropout": True},
                length=DEPTH,
                metadata_params={nn.PARTITION_NAME: None},
            )
            return nn.Dense(1)(scanned(name="layers")(nn.Dense(WIDTH)(x), None)[0])

    params = Model().init({"params": KEY, "dropout": KEY}, X)
    return params, lambda params, x: jnp.mean(Model().apply(params, x, rngs={"dropout": KEY}) ** 2)


def in_nnx(remat):
    class Model(nnx.Module):
        def __init__(self, rngs):
            make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
            self.layers = make(jax.random.split(KEY, DEPTH))
            self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

        def __call__(self, x):
            def block(x, layer):
                return x + jnp.tanh(layer(x))

            block = nnx.remat(block) if remat else block
            return self.head(
                nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)
            )

    graph, params = nnx.split(Model(nnx.Rngs(0)))
    return params, lambda params, x: jnp.mean(nnx.merge(graph, params)(x) ** 2)


def in_equinox():
    class Model(eqx.Module):
        layers: eqx.nn.MLP
        head: eqx.nn.Linear

        def __call__(self, x):
            arrays, static = eqx.partition(self.layers, eqx.is_array)
            x, _ = jax.lax.scan(lambda x, w: (x + eqx.combine(w, static)(x), None), x, arrays)
            return self.head(x)

    make = eqx.filter_vmap(lambda key: eqx.nn.MLP(WIDTH, WIDTH, 16, 1, key=key))
    model = Model(make(jax.random.split(KEY, DEPTH)), eqx.nn.Linear(WIDTH, 1, key=KEY))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    return params, lambda params, x: jnp.mean(jax.vmap(eqx.combine(params, static))(x) ** 2)


def _rearranged(w):
    kernel = 0.5 * w["kernel"].mT.reshape(DEPTH, -1).reshape(DEPTH, WIDTH, WIDTH)
    return w | {"kernel": kernel}


MODELS = {
    "scan": by_hand,
    "remat": lambda: by_hand(layer=jax.checkpoint(dense_layer)),
    "jit and remat outside": lambda: by_hand(outer=lambda f: jax.jit(jax.checkpoint(f))),
    "reversed and unrolled": lambda: by_hand(reverse=True, unroll=2),
    "cast": lambda: by_hand(lambda w: jax.tree.map(lambda x: x.astype("bfloat16"), w)),
    "rearranged": lambda: by_hand(_rearranged),
    "a leaf with no gradient": lambda: by_hand(
        lambda w: w | {"bias": jax.lax.stop_gradient(w["bias"])}
    ),
    "a stack with no gradient": lambda: by_hand(jax.lax.stop_gradient),
    "divided by a traced number": lambda: by_hand(
        lambda w: jax.tree.map(lambda x: x / jnp.sqrt(4.0), w)
    ),
    "with a penalty": lambda: by_hand(
        outer=lambda f: lambda p, x: f(p, x) + (p["layers"]["kernel"] ** 2).sum()
    ),
    "inputs for each layer": with_inputs_for_each_layer,
    "encoder and shorter decoder": lambda: encoder_and_decoder(2),
    "encoder and equal decoder": lambda: encoder_and_decoder(DEPTH),
    "linen": lambda: linen(remat=False),
    "linen, remat": lambda: linen(remat=True),
    "nnx": lambda: in_nnx(remat=False),
    "nnx, remat": lambda: in_nnx(remat=True),
    "equinox": in_equinox,
}
