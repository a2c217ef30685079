"""Predicts the next byte from hashed n-grams of the last few, computing in float16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS = 2**18
WIDTH = 32
ORDER = 6
HIDDEN = 256
Batch = tuple[np.ndarray, np.ndarray]
Params = dict[str, jax.Array]


def batch(data: np.ndarray, positions: np.ndarray) -> Batch:
    """Returns the table rows of the 1- to `ORDER`-grams before each position, and its byte."""
    state = np.zeros(len(positions), np.uint64)
    ids = []
    for back in range(1, ORDER + 1):
        byte = data[np.maximum(positions - back, 0)]
        state = (state + byte + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        ids.append((state >> np.uint64(32)) % ROWS)
    return np.stack(ids, axis=1).astype(np.int32), data[positions].astype(np.int32)


def init() -> Params:
    """Returns float32 weights. The table starts at zero, so an unseen n-gram says nothing."""
    normal = jax.nn.initializers.lecun_normal()
    keys = jax.random.split(jax.random.key(0))
    return {
        "table": jnp.zeros((ROWS, WIDTH)),
        "hidden": normal(keys[0], (ORDER * WIDTH, HIDDEN)),
        "hidden_bias": jnp.full((1, HIDDEN), 0.01, jnp.float32),
        "output": normal(keys[1], (HIDDEN, 256)),
        "output_bias": jnp.zeros((1, 256)),
    }


@jax.jit
def loss(params: Params, batch: Batch) -> jax.Array:
    """Returns the mean cross-entropy in nats."""
    ids, targets = batch
    rows = params["table"][ids].astype(jnp.float16)
    p = {name: x.astype(jnp.float16) for name, x in params.items() if name != "table"}
    hidden = jax.nn.relu(rows.reshape(len(rows), -1) @ p["hidden"] + p["hidden_bias"])
    logits = (hidden @ p["output"] + p["output_bias"]).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, targets))
