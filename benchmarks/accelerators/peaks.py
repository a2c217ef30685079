"""The peak memory of a whole train step on a large transformer, compiled for an H100."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optaxx
from benchmarks import pages, transformer
from benchmarks.accelerators.targets import GPU, compile_step

LARGE = transformer.Size(layers=32, width=4096, hidden=11_008, vocabulary=128_256)
_WEIGHTS = LARGE.shapes(jnp.bfloat16)
_BATCH = jax.ShapeDtypeStruct((1, 2049), jnp.int32)
_MATRICES = r"layers\.(?!norm)"


def int8_adamw(**_: object) -> Any:
    return optaxx.stochastic_rounding(optaxx.adamw(1e-4, state_dtype=jnp.int8))


def int8_muon(**options: Any) -> Any:
    rule = optaxx.muon(0.02, matrices=_MATRICES, state_dtype=jnp.int8, **options)
    return optaxx.master_weights(rule, bits=24)


RULES = {"Int8 AdamW, stochastic rounding": int8_adamw, "Int8 Muon, 24-bit weights": int8_muon}


def memory_of(
    make_step: Callable,
    tx: Any,
    params: Any = _WEIGHTS,
    *,
    loss: Callable = transformer.loss,
    batch: jax.ShapeDtypeStruct = _BATCH,
    on_host: bool = False,
) -> Any:
    """Compiles a step, and returns the compiler's account of its memory."""
    step = make_step(loss, tx)
    state = jax.eval_shape(tx.init, params)
    program = compile_step(GPU, lambda *x: step(*x)[:2], params, state, batch, on_host=on_host)
    return program.memory_analysis()


def peak(memory: Any, where: str = "") -> float:
    """Returns the gigabytes of the weights, the state and the scratch, on the device or "host_"."""
    arguments, scratch, results, shared = (
        getattr(memory, f"{where}{part}_size_in_bytes")
        for part in ("argument", "temp", "output", "alias")
    )
    return (arguments + scratch + results - shared) / 1e9


def in_backward(rule: Any, **options: Any) -> Any:
    tx = transformer.clipped(optaxx.per_layer(rule, "layers"))
    return memory_of(optaxx.step_in_backward, tx, **options)


def listed(make_step: Callable, *, clips: bool) -> float:
    tx = transformer.clipped(int8_adamw()) if clips else int8_adamw()
    return peak(memory_of(make_step, tx, LARGE.listed_shapes(jnp.bfloat16)))


def report() -> str:
    def ordinary(tx: Any, *args: Any, **options: Any) -> str:
        return f"{peak(memory_of(optaxx.train_step, tx, *args, **options)):.1f}"

    stock = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    rows = [
        ["optax's AdamW, in float32", ordinary(stock, LARGE.shapes(jnp.float32)), ""],
        ["optax's AdamW, in bfloat16", ordinary(stock), ""],
    ]
    for name, make in RULES.items():
        whole = ordinary(transformer.clipped(make(stacked="layers")))
        rows.append([name, whole, f"{peak(in_backward(make())):.1f}"])

    for clips, title in (True, "with a clip"), (False, "with no clip"):
        steps = optaxx.train_step, optaxx.step_in_backward
        peaks = [f"{listed(step, clips=clips):.1f}" for step in steps]
        rows.append([f"Int8 AdamW, layers in a list, {title}", *peaks])

    eight = jax.ShapeDtypeStruct((8, *_BATCH.shape), jnp.int32)
    memory = in_backward(int8_adamw(), loss=transformer.loss_in_microbatches, batch=eight)
    rows.append(["Int8 AdamW, eight microbatches", "", f"{peak(memory):.1f}"])

    memory = in_backward(int8_adamw(), on_host=True)
    state = memory.host_argument_size_in_bytes / 1e9
    on_host = f"{peak(memory):.1f}, and {peak(memory, 'host_'):.1f} on the host"
    rows.append([f"Int8 AdamW, with its {state:.1f} GB of state on the host", "", on_host])
    return pages.table(["Peak GB on an H100", "`train_step`", "`step_in_backward`"], rows)
