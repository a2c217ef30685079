"""The demo's optimizer and train step, and their nearest match in stock optax."""

from collections.abc import Callable, Iterator
from typing import cast

import jax
import numpy as np
import optax

import optaxx
from optaxx.demo import _model
from optaxx.demo._text import Corpus

BATCH = 512
_LAYER_RATE = 0.01
_TABLE_RATE = 3.0
_LAYERS = ("hidden", "hidden_bias", "output", "output_bias")
_LABELS = {"table": "table", **dict.fromkeys(_LAYERS, "layers")}
_Stepped = tuple[_model.Params, optax.OptState, jax.Array]
Step = Callable[[_model.Params, optax.OptState, _model.Batch], _Stepped]


def optimizer(steps: int, state_dtype: str | None = None) -> optax.GradientTransformation:
    """Returns adamax with LAMB's trust ratio for the layers, sparse momentum for the table."""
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
    """Returns a step whose cost follows the batch, not the table."""
    step = optaxx.train_step(_model.loss, tx, sparse="table")
    return jax.jit(lambda *arguments: step(*arguments)[:3], donate_argnums=(0, 1))


def stock_optax(steps: int) -> tuple[optax.GradientTransformation, Step]:
    """Returns the same model in optax alone: dense momentum, and a loss scale that is fixed."""
    matrices = {name: name in ("hidden", "output") for name in _LABELS}
    layers = optax.chain(
        optax.scale_by_adamax(),
        optax.masked(optax.scale_by_trust_ratio(), matrices),
        optax.scale_by_learning_rate(_schedule(_LAYER_RATE, steps)),
    )
    table = optax.sgd(_schedule(_TABLE_RATE, steps), momentum=0.9)
    chain = optax.chain(
        optax.scale(2.0**-14),
        optax.clip_by_global_norm(1.0),
        optax.partition({"layers": layers, "table": table}, _LABELS),
    )
    tx = optax.apply_if_finite(chain, max_consecutive_errors=steps)

    def step(params: _model.Params, state: optax.OptState, batch: _model.Batch) -> _Stepped:
        loss, grads = jax.value_and_grad(lambda p: 2.0**14 * _model.loss(p, batch))(params)
        updates, state = tx.update(grads, state, params)
        return cast(_model.Params, optax.apply_updates(params, updates)), state, loss / 2.0**14

    return tx, jax.jit(step, donate_argnums=(0, 1))


def batches(corpus: Corpus) -> Iterator[_model.Batch]:
    """Returns shuffled training batches, without end."""
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(corpus.train)
        for start in range(0, len(order) - BATCH + 1, BATCH):
            yield _model.batch(corpus.data, order[start : start + BATCH])


def held_out_loss(params: _model.Params, corpus: Corpus) -> float:
    """Returns the mean loss over all held-out bytes, in nats."""
    parts = np.array_split(corpus.held_out, 1 + len(corpus.held_out) // 8192)
    losses = [_model.loss(params, _model.batch(corpus.data, part)) for part in parts]
    return float(np.average(losses, weights=[len(part) for part in parts]))


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optaxx.warmup_schedule(peak, steps, warmup_fraction=0.05, decay="cosine")
