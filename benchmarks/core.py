"""The library's core: Adamax, sparse momentum, and the whole chain."""

from functools import partial
from types import ModuleType

import jax.numpy as jnp
import optax

import optaxx
from benchmarks import dense, harness, paddle_ops, pytorch, sparse
from benchmarks.harness import OURS, Case

RATE = 0.01
ROWS = 1_000_000
Transformation = optax.GradientTransformation


def adamax() -> Case:
    params, grads, size = dense.model("transformer")
    contenders = {
        OURS: harness.optimizer(optaxx.adamax(RATE), params, [grads]),
        "optax": harness.optimizer(optax.adamax(RATE), params, [grads]),
    }
    if pytorch.AVAILABLE:
        contenders["PyTorch"] = pytorch.adamax(params, grads, RATE)
    if paddle_ops.AVAILABLE:
        contenders["Paddle"] = paddle_ops.adamax(params, grads, RATE)
    return Case(contenders, size)


def adamax_on_a_table() -> Case:
    table, _, slices = sparse.problem(ROWS)
    ours = harness.optimizer(optaxx.adamax(RATE), table, slices)
    return Case({OURS: ours, **sparse.dense_peers(optax.adamax(RATE), table, slices)}, table.nbytes)


def momentum(*, nesterov: bool, l2_decay: float) -> Case:
    table, pairs, slices = sparse.problem(ROWS)
    options = {"nesterov": nesterov, "l2_decay": l2_decay}
    stock = optax.sgd(RATE, 0.9, nesterov=nesterov)
    if l2_decay:
        stock = optax.chain(optax.add_decayed_weights(l2_decay), stock)
    contenders = {
        OURS: harness.optimizer(optaxx.sparse_momentum(RATE, 0.9, **options), table, slices),
        **sparse.dense_peers(stock, table, slices),
    }
    if pytorch.AVAILABLE:
        contenders["PyTorch"] = pytorch.momentum(table, pairs, RATE, **options)
    if paddle_ops.AVAILABLE:
        contenders["Paddle"] = paddle_ops.momentum(table, pairs, RATE, **options)
    return Case(contenders, table.nbytes)


def whole_chain() -> Case:
    """A loss scale around Adamax with a trust ratio for the layers, and momentum for a table."""
    layers, layer_grads, size = dense.model("transformer", jnp.float16)
    table, _, slices = sparse.problem(ROWS)
    params = {"layers": layers, "table": table}
    batches = [{"layers": layer_grads, "table": rows} for rows in slices]

    def chain(library: ModuleType, for_table: Transformation) -> Transformation:
        for_layers = optax.chain(
            library.scale_by_adamax(),
            library.scale_by_trust_ratio(),
            library.scale_by_learning_rate(RATE),
        )
        rules = {"layers": for_layers, "table": for_table}
        return optax.partition(rules, {"layers": "layers", "table": "table"})

    ours = optaxx.dynamic_loss_scale(
        chain(optaxx, optaxx.sparse_momentum(RATE, 0.9)), init_scale=2**14, max_scale=2**14
    )
    stock = dense.stock_loss_scale(chain(optax, optax.sgd(RATE, 0.9)))

    def stock_step(params: dict, state: optax.OptState, grads: dict) -> tuple:
        return harness.stepper(stock)(params, state, grads | {"table": grads["table"].to_dense()})

    contenders = {
        OURS: harness.optimizer(ours, params, batches),
        "optax": harness.jitted(stock_step, stock, params, batches),
    }
    return Case(contenders, size + table.nbytes)


CASES = {
    "Adamax": adamax,
    "Adamax, sparse gradient": adamax_on_a_table,
    "Sparse momentum": partial(momentum, nesterov=False, l2_decay=0.0),
    "Sparse momentum, Nesterov": partial(momentum, nesterov=True, l2_decay=0.0),
    "Sparse momentum, Nesterov and L2": partial(momentum, nesterov=True, l2_decay=1e-4),
    "The core chain": whole_chain,
}
