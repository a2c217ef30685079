"""Whole train steps of a scanned transformer, with and without `step_in_backward`."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxx
from benchmarks import harness
from benchmarks.harness import OURS, Case

_HEAD_WIDTH = 128  # As in Llama.


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    vocabulary: int

    def shapes(self, dtype: Any) -> dict[str, Any]:
        """Returns the shapes of the weights, which are those of a Llama."""
        square = self.width, self.width
        layer = dict.fromkeys(["query", "key", "value", "out"], square)
        layer |= dict.fromkeys(["gate", "up"], (self.width, self.hidden))
        layer |= {"down": (self.hidden, self.width)}
        layer |= dict.fromkeys(["norm1", "norm2"], (self.width,))
        return {
            "embedding": jax.ShapeDtypeStruct((self.vocabulary, self.width), dtype),
            "layers": {k: jax.ShapeDtypeStruct((self.layers, *x), dtype) for k, x in layer.items()},
            "head": jax.ShapeDtypeStruct((self.width, self.vocabulary), dtype),
        }

    def listed_shapes(self, dtype: Any) -> dict[str, Any]:
        """Returns the same, with the layers in a list."""
        shapes = self.shapes(dtype)
        layer = {k: jax.ShapeDtypeStruct(x.shape[1:], dtype) for k, x in shapes["layers"].items()}
        return shapes | {"layers": [layer] * self.layers}


SMALL = Size(layers=24, width=256, hidden=688, vocabulary=1024)


def _normalised(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-6)).astype(x.dtype) * (1 + scale[None, None])


@jax.checkpoint
def _layer(x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
    y = _normalised(x, w["norm1"])
    by_head = *x.shape[:2], -1, _HEAD_WIDTH
    heads = [(y @ w[name]).reshape(by_head) for name in ("query", "key", "value")]
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["out"]
    y = _normalised(x, w["norm2"])
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]


def _cross_entropy(head: jax.Array, x: jax.Array, ids: jax.Array) -> jax.Array:
    logits = (x @ head).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def loss(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    """Returns the loss of predicting each next token. Each layer is recomputed on the way back."""
    x = params["embedding"][ids[:, :-1]]
    if isinstance(params["layers"], list):
        x = reduce(_layer, params["layers"], x)
    else:
        x, _ = jax.lax.scan(lambda x, w: (_layer(x, w), None), x, params["layers"])
    return _cross_entropy(params["head"], x, ids)


def loss_in_microbatches(params: dict[str, Any], ids: jax.Array) -> jax.Array:
    """Like `loss`, for ids with one more axis. Each layer takes the microbatches in turn."""

    def for_each(xs: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        return jax.lax.map(lambda x: _layer(x, w), xs), None

    xs, _ = jax.lax.scan(for_each, params["embedding"][ids[..., :-1]], params["layers"])
    head = jax.checkpoint(lambda batch: _cross_entropy(params["head"], *batch))
    return jax.lax.map(head, (xs, ids)).mean()


def clipped(tx: Any) -> Any:
    """Returns `tx` behind an overflow check and a clip."""
    return optaxx.skip_nonfinite(optax.chain(optaxx.clip_by_global_norm(1.0), tx))


def compare(*, clips: bool) -> Case:
    """The ordinary step takes the rule as it is, without `per_layer`, which is its fastest form."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32)),
        SMALL.shapes(jnp.float32),
    )
    batches = [jnp.asarray(rng.integers(SMALL.vocabulary, size=(2, 129)))]
    rule = optaxx.adamw(1e-3)
    by_layer = optaxx.per_layer(rule, "layers")
    if clips:
        rule, by_layer = clipped(rule), clipped(by_layer)
    ordinary = optaxx.train_step(loss, rule)
    contenders = {
        OURS: harness.jitted(optaxx.step_in_backward(loss, by_layer), by_layer, params, batches),
        "ordinary step": harness.jitted(lambda *x: ordinary(*x)[:3], rule, params, batches),
    }
    return Case(contenders, 4 * optax.tree.size(params))


CASES = {
    "A step in the backward pass": partial(compare, clips=False),
    "The same with a global clip": partial(compare, clips=True),
}
