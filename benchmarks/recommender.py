"""A whole train step, forward pass included: seven past items and a candidate, to a click."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxx
from benchmarks import harness, pytorch
from benchmarks.harness import OURS, Case
from benchmarks.sparse import draw_ids

WIDTH, ITEMS, HIDDEN = 32, 8, 128


def loss(params: Any, batch: Any) -> jax.Array:
    ids, clicks = batch
    features = params["items"][ids].reshape(len(ids), -1)
    logits = jax.nn.relu(features @ params["hidden"]) @ params["output"]
    return optax.sigmoid_binary_cross_entropy(logits, clicks).sum()


def in_jax(tx: Any, value_and_grad: Any, params: Any, batches: Any) -> harness.Contender:
    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = value_and_grad(params, batch)
        return *harness.stepper(tx)(params, state, grads), value

    return harness.jitted(step, tx, params, jax.device_put(batches))


def in_pytorch(params: Any, batches: Any) -> harness.Contender:
    torch = pytorch.torch
    p = {name: pytorch.tensor(x).requires_grad_() for name, x in params.items()}
    optimizers = [
        torch.optim.SparseAdam([p["items"]]),
        torch.optim.Adam([p["hidden"], p["output"]], fused=True),
    ]
    upcoming = harness.stream(jax.tree.map(pytorch.tensor, batches))
    entropy = torch.nn.BCEWithLogitsLoss(reduction="sum")

    def step() -> None:
        ids, clicks = next(upcoming)
        features = torch.nn.functional.embedding(ids, p["items"], sparse=True).flatten(1)
        logits = (features @ p["hidden"]).relu() @ p["output"]
        entropy(logits, clicks).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return pytorch.contender(step, jax.tree.leaves(p))


def train_step(rows: int) -> Case:
    rng = np.random.default_rng(0)
    shapes = {"items": (rows, WIDTH), "hidden": (ITEMS * WIDTH, HIDDEN), "output": (HIDDEN,)}
    params = {k: jnp.asarray(0.1 * rng.standard_normal(s, np.float32)) for k, s in shapes.items()}
    ids = [draw_ids(rng, rows).reshape(-1, ITEMS) for _ in range(64)]
    batches = [(x, rng.integers(2, size=len(x)).astype(np.float32)) for x in ids]
    sparse = optaxx.sparse_value_and_grad(loss, "items")
    contenders = {
        OURS: in_jax(optaxx.lazy(optaxx.adam()), sparse, params, batches),
        "optax": in_jax(optax.adam(1e-3), jax.value_and_grad(loss), params, batches),
    }
    if pytorch.AVAILABLE:
        contenders["PyTorch"] = in_pytorch(params, batches)
    return Case(contenders, params["items"].nbytes)


CASES = {
    f"Recommender, {name} rows": partial(train_step, rows)
    for name, rows in (("100k", 10**5), ("1M", 10**6))
}
