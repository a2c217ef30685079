"""PaddlePaddle's side of the comparisons, on a CPU."""

from collections.abc import Sequence
from importlib.util import find_spec

import jax
import numpy as np
from jax.typing import ArrayLike

from benchmarks.harness import Contender, stream

AVAILABLE = jax.default_backend() == "cpu" and find_spec("paddle") is not None
Batches = Sequence[tuple[np.ndarray, np.ndarray]]


def adamax(params: Sequence[ArrayLike], grads: Sequence[ArrayLike], rate: float) -> Contender:
    import paddle

    weights = []
    for param, grad in zip(params, grads, strict=True):
        weight = paddle.create_parameter(np.shape(param), "float32")
        weight.set_value(np.asarray(param))
        weight.grad = paddle.to_tensor(np.asarray(grad))
        weights.append(weight)
    optimizer = paddle.optimizer.Adamax(rate, parameters=weights)
    return Contender(optimizer.step, lambda: [weight.numpy() for weight in weights])


def momentum(
    table: ArrayLike, batches: Batches, rate: float, *, nesterov: bool, l2_decay: float
) -> Contender:
    """The dense op, on a gradient that is kept at zero between steps.

    That is many times faster than Paddle's `sparse_momentum` op, or its sparse embedding.
    """
    import paddle

    weight = paddle.to_tensor(np.asarray(table))
    velocity = paddle.zeros_like(weight)
    grad = paddle.zeros_like(weight)
    learning_rate = paddle.to_tensor([rate])
    zeros = paddle.zeros(batches[0][1].shape)
    decay = "l2_decay" if l2_decay else ""
    upcoming = stream([(paddle.to_tensor(ids), paddle.to_tensor(rows)) for ids, rows in batches])

    def step() -> None:
        ids, rows = next(upcoming)
        grad.index_add_(ids, 0, rows)
        paddle._C_ops.momentum_(  # noqa: SLF001
            weight, grad, velocity, learning_rate, None, 0.9, nesterov, decay, l2_decay, False, 1.0
        )
        grad.scatter_(ids, zeros)

    return Contender(step, lambda: [weight.numpy()])
