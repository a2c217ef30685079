"""One small model in four forms, each behind the same interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

ROWS, WIDTH = 12, 4


class Model(NamedTuple):
    params: Any
    apply: Callable  # (params, ids) -> outputs
    table: str
    kernel: str


class Linen(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(ROWS, WIDTH, self.dtype, name="embed")(ids)
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return nn.Dense(3, name="value", kernel_init=boxed)(nn.LayerNorm()(x))


class Nnx(nnx.Module):
    def __init__(self, dtype=None):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(ROWS, WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.value = nnx.Linear(WIDTH, 3, rngs=rngs)

    def __call__(self, ids):
        return self.value(self.norm(self.embed(ids)))


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    value: eqx.nn.Linear

    def __init__(self):
        self.embed = eqx.nn.Embedding(ROWS, WIDTH, key=jax.random.key(0))
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.value = eqx.nn.Linear(WIDTH, 3, key=jax.random.key(1))

    def __call__(self, i):
        return self.value(self.norm(self.embed(i)))


def plain():
    params = {
        "embed": jnp.sin(jnp.arange(ROWS * WIDTH, dtype=float)).reshape(ROWS, WIDTH),
        "value": {"kernel": jnp.ones((WIDTH, 3)), "bias": jnp.ones((1, 3))},
    }

    def apply(p, ids):
        return p["embed"][ids] @ p["value"]["kernel"] + p["value"]["bias"]

    return Model(params, apply, "embed", "value.kernel")


def linen(dtype=None):
    module = Linen(dtype)
    params = module.init(jax.random.key(0), jnp.arange(2))["params"]
    return Model(
        params, lambda p, ids: module.apply({"params": p}, ids), "embed.embedding", "value.kernel"
    )


def flax_nnx(dtype=None):
    graph, params = nnx.split(Nnx(dtype))
    return Model(params, lambda p, ids: nnx.merge(graph, p)(ids), "embed.embedding", "value.kernel")


def equinox():
    return Model(Equinox(), lambda m, ids: jax.vmap(m)(ids), "embed.weight", "value.weight")


MODELS = [plain, linen, flax_nnx, equinox]
