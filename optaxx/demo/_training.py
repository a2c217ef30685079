"""The demo's optimizer and train step, and their nearest match in stock optax."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import optaxx
from optaxx.demo import _model
from optaxx.demo._text import Corpus

BATCH = 512
_LAYER_RATE, _TABLE_RATE = 0.01, 3.0
_LABELS = {"table": "table", "layers": "layers"}
Step = Callable[[Any, Any, _model.Batch], tuple[Any, Any, jax.Array]]


def optimizer(steps: int, state_dtype: Any = None) -> optax.GradientTransformation:
    """Adamax with LAMB's trust ratio for the layers, sparse momentum for the table."""
    layers = optax.chain(
        optaxx.scale_by_adamax(state_dtype=state_dtype),
        optaxx.scale_by_trust_ratio(mask="(hidden|output)$"),
        optaxx.scale_by_learning_rate(_schedule(_LAYER_RATE, steps)),
    )
    table = optaxx.sparse_momentum(_schedule(_TABLE_RATE, steps), state_dtype=state_dtype)
    return optaxx.dynamic_loss_scale(
        optax.chain(
            optaxx.clip_by_global_norm(1.0),
            optax.partition({"layers": layers, "table": optaxx.lazy(table)}, _LABELS),
        )
    )


def train_step(tx: optax.GradientTransformation) -> Step:
    """A step whose cost follows the batch, not the table."""

    def step(params: Any, state: Any, batch: _model.Batch) -> Any:
        ids, targets = batch

        def scaled_loss(rows: jax.Array, layers: Any) -> Any:
            loss = _model.loss(rows, layers, targets)
            return optaxx.scale_loss(loss, state), loss

        grad = jax.grad(scaled_loss, argnums=(0, 1), has_aux=True)
        (rows, layers), loss = grad(params["table"][ids], params["layers"])
        table = optaxx.IndexedSlices(ids, rows, params["table"].shape)
        grads: Any = {"table": table, "layers": layers}
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step, donate_argnums=(0, 1))


def stock_optax(steps: int) -> tuple[optax.GradientTransformation, Step]:
    """The same model in optax alone: dense momentum, and a loss scale that is fixed."""
    matrices = {"hidden": True, "output": True, "hidden_bias": False, "output_bias": False}
    layers = optax.chain(
        optax.scale_by_adamax(),
        optax.masked(optax.scale_by_trust_ratio(), {"table": False, "layers": matrices}),
        optax.scale_by_learning_rate(_schedule(_LAYER_RATE, steps)),
    )
    table = optax.sgd(_schedule(_TABLE_RATE, steps), momentum=0.9)
    chain = optax.chain(
        optax.scale(2.0**-14),
        optax.clip_by_global_norm(1.0),
        optax.partition({"layers": layers, "table": table}, _LABELS),
    )
    tx = optax.apply_if_finite(chain, max_consecutive_errors=steps)

    def step(params: Any, state: Any, batch: _model.Batch) -> Any:
        loss, grads = jax.value_and_grad(lambda p: 2.0**14 * _loss(p, batch))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss / 2.0**14

    return tx, jax.jit(step, donate_argnums=(0, 1))


def batches(corpus: Corpus) -> Iterator[_model.Batch]:
    """Shuffled training batches, without end."""
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(corpus.train)
        for start in range(0, len(order) - BATCH + 1, BATCH):
            yield _model.batch(corpus.data, order[start : start + BATCH])


def held_out_loss(params: Any, corpus: Corpus) -> float:
    """The mean loss over all held-out bytes, in nats."""
    parts = np.array_split(corpus.held_out, 1 + len(corpus.held_out) // 8192)
    losses = [_loss(params, _model.batch(corpus.data, part)) for part in parts]
    return float(np.average(losses, weights=[len(part) for part in parts]))


@jax.jit
def _loss(params: Any, batch: _model.Batch) -> jax.Array:
    ids, targets = batch
    return _model.loss(params["table"][ids], params["layers"], targets)


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optaxx.warmup_schedule(peak, steps, warmup_fraction=0.05, decay="cosine")
