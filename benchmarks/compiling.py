"""The time and the memory that it takes to trace and compile a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optaxx
from benchmarks import dense, harness, sparse, tables
from benchmarks.harness import OURS

TABLES = np.geomspace(10, 1_000_000, 100).astype(int).tolist()


def build(step: Callable, tx: Any, params: Any, batch: Any) -> None:
    state = jax.eval_shape(tx.init, params)
    jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batch).compile()


def many_tables(tx: Any) -> None:
    params = [jax.ShapeDtypeStruct((rows, sparse.WIDTH), jnp.float32) for rows in TABLES]
    ids = jax.ShapeDtypeStruct((len(TABLES), 2048, 1), jnp.int32)
    build(tables.train_step(tx), tx, params, ids)


def many_leaves(tx: Any, dtype: Any) -> None:
    shapes = dense.TREES["1,000 small leaves"]
    params, grads = ([jax.ShapeDtypeStruct(s, t) for s in shapes] for t in (jnp.float32, dtype))
    build(harness.stepper(tx), tx, params, grads)


def beside_optax(ours: Any, stock: Any, dtype: Any = jnp.float32) -> dict[str, Callable]:
    return {OURS: partial(many_leaves, ours, dtype), "optax": partial(many_leaves, stock, dtype)}


CASES = {
    "Compile row-wise Adagrad, 100 tables": {OURS: partial(many_tables, tables.ADAGRAD)},
    "Compile lazy Adam, 100 tables": {OURS: partial(many_tables, optaxx.lazy(optaxx.adam()))},
    "Compile deferred AdamW, 100 tables": {OURS: partial(many_tables, sparse.DEFERRED_ADAM[0])},
    "Compile AdamW, 1,000 leaves": beside_optax(*dense.ADAMW),
}
