"""PyTorch's side of the comparisons, on the kind of device that JAX uses."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Contender, stream

try:
    import torch
except ImportError:
    torch = None

DEVICE = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
AVAILABLE = torch is not None and (
    DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available())
)


HAS_FBGEMM = AVAILABLE and DEVICE == "cpu" and find_spec("fbgemm_gpu") is not None


def tensor(x: Any) -> Any:
    return torch.tensor(np.asarray(x), device=DEVICE)


def contender(step: Callable[[], object], weights: Sequence[Any]) -> Contender:
    def run() -> None:
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return Contender(run, lambda: [w.detach().float().cpu() for w in weights])


def adamw(params: Any, grads: Any, *, clip: bool, scaler: bool = False) -> Contender:
    """Fused AdamW. Gradients are float32, as under autocast."""
    weights = [tensor(p).requires_grad_() for p in params]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = tensor(grad).float()
    fused = torch.optim.AdamW(weights, 1e-3, weight_decay=0.01, fused=True)
    # Unscaling works in place. A fixed scale of 1 costs the same, and keeps the gradients.
    scale = torch.amp.GradScaler(DEVICE, 1.0, growth_interval=2**30, enabled=scaler)
    scale.scale(tensor(0.0))

    def step() -> None:
        scale.unscale_(fused)
        if clip:
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        scale.step(fused)
        scale.update()

    return contender(step, weights)


def adamax(params: Any, grads: Any, rate: float) -> Contender:
    """It has no fused form. By default PyTorch picks the faster of the other two for the device."""
    weights = [tensor(p).requires_grad_() for p in params]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = tensor(grad)
    return contender(torch.optim.Adamax(weights, rate).step, weights)


def momentum(
    table: Any, batches: Sequence[tuple[Any, Any]], rate: float, *, nesterov: bool, l2_decay: float
) -> Contender:
    """Fused SGD, on a dense gradient that is kept at zero between steps.

    Given sparse gradients, its velocity would be a sparse tensor that grows on every step.
    """
    weight = tensor(table).requires_grad_()
    weight.grad = torch.zeros_like(weight)
    sgd = torch.optim.SGD([weight], rate, 0.9, weight_decay=l2_decay, nesterov=nesterov, fused=True)
    upcoming = stream([(tensor(ids), tensor(rows)) for ids, rows in batches])

    def step() -> None:
        ids, rows = next(upcoming)
        weight.grad.index_add_(0, ids, rows)
        sgd.step()
        weight.grad.index_fill_(0, ids, 0)

    return contender(step, [weight])


def sparse_adam(table: Any, batches: Sequence[tuple[Any, Any]]) -> Contender:
    """`SparseAdam` on uncoalesced gradients, as an embedding's backward pass gives them."""
    weight = tensor(table).requires_grad_()
    adam = torch.optim.SparseAdam([weight])
    sparse = partial(torch.sparse_coo_tensor, size=weight.shape, check_invariants=False)
    upcoming = stream([sparse(tensor(ids)[None], tensor(rows)) for ids, rows in batches])

    def step() -> None:
        weight.grad = next(upcoming)
        adam.step()

    return contender(step, [weight])


def fbgemm_tables(tables: Sequence[Any], rate: float, eps: float) -> Any:
    """FBGEMM's tables, with these weights and its exact row-wise Adagrad. It checks no ids."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    specs = [(*t.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for t in tables]
    layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
        specs,
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=rate,
        eps=eps,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    for theirs, ours in zip(layer.split_embedding_weights(), tables, strict=True):
        theirs.copy_(tensor(ours))
    return layer


def without_padding(ids: np.ndarray) -> tuple[Any, Any]:
    """The real ids of some bags in one list, and where in it each bag starts."""
    return with_offsets(ids[ids >= 0], (ids >= 0).sum(-1).ravel())


def with_offsets(ids: np.ndarray, lengths: np.ndarray) -> tuple[Any, Any]:
    """The same for jagged bags, less any ids after the last."""
    offsets = np.cumulative_sum(lengths, include_initial=True)
    return tensor(ids[: offsets[-1]]).long(), tensor(offsets).long()
