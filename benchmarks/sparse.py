"""Optimizer steps on 4,096 ids of a table."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optaxx
from benchmarks import harness, pytorch
from benchmarks.harness import OURS, Case

IDS, WIDTH = 4096, 64
DEFERRED = (
    optaxx.deferred_momentum(0.01, nesterov=True, l2_decay=1e-4),
    optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.01, 0.9, nesterov=True)),
)
DEFERRED_ADAM = optaxx.deferred_adam(weight_decay=0.01), optax.adamw(1e-3, weight_decay=0.01)


def draw_ids(
    rng: np.random.Generator, rows: int, kind: str = "Zipf", size: Any = IDS
) -> np.ndarray:
    if kind == "uniform":
        return rng.integers(rows, size=size)
    # Zipf with exponent 1.1, its ranks scattered over the table.
    return rng.zipf(1.1, size) % rows * 999_983 % rows


def problem(rows: int, kind: str = "Zipf") -> tuple[Any, list[Any], list[Any]]:
    """A table, and 64 batches as pairs and as slices: too many to stay in cache."""
    rng = np.random.default_rng(0)
    pairs = [
        (draw_ids(rng, rows, kind), rng.standard_normal((IDS, WIDTH), np.float32))
        for _ in range(64)
    ]
    slices = [optaxx.IndexedSlices(*pair, (rows, WIDTH)) for pair in pairs]
    return jnp.ones((rows, WIDTH)), pairs, slices


def dense_peers(tx: Any, table: Any, slices: list[Any]) -> dict[str, harness.Contender]:
    """Optax from the same ids and rows, which it must scatter; and with that done for it."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        return harness.stepper(tx)(params, state, grads.to_dense())

    return {
        "optax": harness.jitted(step, tx, table, slices),
        "optax, ready": harness.optimizer(tx, table, [slices[0].to_dense()]),
    }


def lazy_adam(kind: str = "Zipf") -> Case:
    table, pairs, slices = problem(1_000_000, kind)
    ours = harness.optimizer(optaxx.lazy(optaxx.adam()), table, slices)
    contenders = {OURS: ours, **dense_peers(optax.adam(1e-3), table, slices)}
    if pytorch.AVAILABLE:
        contenders["PyTorch"] = pytorch.sparse_adam(table, pairs)
    return Case(contenders, table.nbytes)


def half_table(dtype: Any) -> Case:
    table, _, slices = problem(1_000_000)
    tx = optaxx.master_weights(optaxx.lazy(optaxx.adam()))
    ours = harness.optimizer(tx, table.astype(dtype), slices)
    return Case({OURS: ours, **dense_peers(optax.adam(1e-3), table, slices)}, table.nbytes)


def averaged() -> Case:
    """The peer takes the same lazy step, and then averages the whole table with optax."""
    table, _, slices = problem(1_000_000)
    lazy = optaxx.lazy(optaxx.adam())

    def step(params: Any, state: Any, grads: Any) -> Any:
        params, inner = harness.stepper(lazy)(params, state[0], grads)
        return params, (inner, optax.incremental_update(params, state[1], 0.001))

    stock = lazy._replace(init=lambda params: (lazy.init(params), jnp.copy(params)))
    contenders = {
        OURS: harness.optimizer(optaxx.average_weights(lazy, 0.999), table, slices),
        "optax": harness.jitted(step, stock, table, slices),
    }
    return Case(contenders, table.nbytes)


def deferred(tx: Any, stock: Any) -> Case:
    table, _, slices = problem(1_000_000)

    def step(params: Any, state: Any, grads: Any) -> Any:
        params, state = optaxx.catch_up(params, state, {"table": grads.indices})
        return harness.stepper(tx)(params, state, {"table": grads})

    ours = harness.jitted(step, tx, {"table": table}, slices, lambda *x: optaxx.catch_up(*x)[0])
    return Case({OURS: ours, **dense_peers(stock, table, slices)}, table.nbytes)


CASES = {
    "Lazy Adam, Zipf ids": lazy_adam,
    "Lazy Adam, uniform ids": partial(lazy_adam, "uniform"),
    "Lazy Adam, float16 table, master": partial(half_table, jnp.float16),
    "Lazy Adam, bfloat16 table, master": partial(half_table, jnp.bfloat16),
    "Lazy Adam, averaged": averaged,
    "Deferred momentum, with catch_up": partial(deferred, *DEFERRED),
    "Deferred AdamW, with catch_up": partial(deferred, *DEFERRED_ADAM),
}
