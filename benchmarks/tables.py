"""Whole steps of row-wise Adagrad on tables and bags, beside FBGEMM's fused kernels."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optaxx
from benchmarks import harness, pytorch
from benchmarks.harness import Case
from benchmarks.sparse import WIDTH, draw_ids

RATE, EPS = 0.01, 1e-8
MANY = np.geomspace(10, 1_000_000, 26).astype(int).tolist()
ADAGRAD = optaxx.adagrad(RATE, 0.0, EPS, eps_placement="denominator", row_wise=True)


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids[:, 0]] if ids.shape[1] == 1 else optaxx.embedding_bag(table, ids)


def train_step(tx: Any, look_up: Callable = look_up) -> Callable:
    """The loss is half the sum of the squares of what was looked up."""

    def loss(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        return sum((look_up(t, i) ** 2).sum() / 2 for t, i in zip(tables, ids, strict=True))

    def step(tables: list[jax.Array], state: Any, ids: jax.Array) -> Any:
        grads = optaxx.sparse_value_and_grad(loss, True)(tables, ids)[1]
        return harness.stepper(tx)(tables, state, grads)

    return step


def problem(sizes: Sequence[int], bags: int, bag: int, full: float = 1.0) -> tuple[list, list]:
    """Tables, and 16 batches of shape `[tables, bags, bag]`, in which padding is -1."""
    rng = np.random.default_rng(0)
    tables = [jnp.asarray(rng.random((rows, WIDTH), np.float32)) for rows in sizes]
    batches = []
    for _ in range(16):
        ids = np.stack([draw_ids(rng, rows, size=(bags, bag)) for rows in sizes])
        lengths = rng.binomial(bag, full, (len(sizes), bags, 1))
        batches.append(np.where(np.arange(bag) < lengths, ids, -1).astype(np.int32))
    return tables, batches


def in_fbgemm(tables: Sequence[Any], batches: Sequence[np.ndarray]) -> harness.Contender:
    """One fused operator for all the tables. It updates them in its backward pass."""
    layer = pytorch.fbgemm_tables(tables, RATE, EPS)
    stream = itertools.cycle([pytorch.without_padding(ids) for ids in batches])
    return pytorch.contender(lambda: (layer(*next(stream)).square().sum() / 2).backward())


def compare(sizes: Sequence[int], bags: int, bag: int, full: float = 1.0) -> Case:
    tables, batches = problem(sizes, bags, bag, full)
    ours = partial(harness.jitted, train_step(ADAGRAD), ADAGRAD, tables)
    contenders = {"optaxx": ours(jax.device_put(batches))}
    if pytorch.HAS_FBGEMM:
        contenders["FBGEMM"] = in_fbgemm(tables, batches)
    if full < 1:
        unpadded = problem(sizes, bags, round(bag * full))[1]
        contenders["itself without padding"] = ours(jax.device_put(unpadded))
    return Case(contenders, sum(table.nbytes for table in tables))


def table_size() -> Case:
    contenders = {}
    for name, rows in (("optaxx", 10_000_000), ("itself at 1M", 1_000_000)):
        tables, batches = problem([rows], 4096, 20)
        contenders[name] = harness.jitted(
            train_step(ADAGRAD), ADAGRAD, tables, jax.device_put(batches)
        )
    return Case(contenders, 10_000_000 * WIDTH * 4)


def compile_time() -> Case:
    tables, batches = problem(MANY, 2048, 1)

    def build() -> None:
        jax.clear_caches()
        step = jax.jit(train_step(ADAGRAD), donate_argnums=(0, 1))
        step.lower(tables, jax.eval_shape(ADAGRAD.init, tables), batches[0]).compile()

    return Case({"optaxx": harness.Contender(build)}, 1)


CASES = {
    "Adagrad, one table, 4,096 ids": partial(compare, [10**6], 4096, 1),
    "Adagrad, 26 tables, 2,048 ids each": partial(compare, MANY, 2048, 1),
    "Adagrad, one table, 4,096 bags of 20": partial(compare, [10**6], 4096, 20),
    "Adagrad, the same bags 20% full": partial(compare, [10**6], 4096, 20, 0.2),
    "Adagrad, 26 tables, 2,048 bags of 8 each": partial(compare, MANY, 2048, 8),
    "Adagrad, bags of 20, 10M rows": table_size,
    "Compile Adagrad, 26 tables": compile_time,
}
