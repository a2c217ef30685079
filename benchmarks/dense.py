"""Optimizer steps over a whole model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxx
from benchmarks import harness, pytorch
from benchmarks.harness import OURS, Case

_LAYER = [(512, 512)] * 4 + [(512, 2048), (2048, 512), (2048,)] + [(512,)] * 9
TREES = {
    "transformer": [(16384, 512), *_LAYER * 7],
    "a transformer's matrices": [shape for shape in _LAYER if len(shape) == 2] * 2,
    "odd shapes": [(1_000_003,), (1009, 997), (101, 103, 107), (3, 3, 331, 337), (13,)] * 7,
    "convolutions": [(3, 3, 256, 384), (384, 256, 3, 3), (384,)] * 16,  # Flax's, and Equinox's.
    "1,000 small leaves": [(31, 37), (37,), (96, 64), (5,)] * 250,
}


def model(tree: str, grad_dtype: Any = jnp.float32) -> tuple[list[Any], list[Any], int]:
    rng = np.random.default_rng(0)
    params, grads = (
        [jnp.asarray(rng.standard_normal(s, np.float32), dtype) for s in TREES[tree]]
        for dtype in (jnp.float32, grad_dtype)
    )
    return params, grads, sum(p.nbytes for p in params)


def compare(
    ours: Any,
    stock: Any,
    tree: str = "transformer",
    dtype: Any = jnp.float32,
    rounded: bool = False,
    **torch: bool,
) -> Case:
    params, grads, size = model(tree, dtype)
    contenders = {
        OURS: harness.optimizer(ours, params, [grads]),
        "optax": harness.optimizer(stock, params, [grads]),
    }
    if torch and pytorch.AVAILABLE:
        wide = optax.tree.cast(grads, jnp.float32)
        contenders["PyTorch"] = pytorch.adamw(params, wide, **torch)
    return Case(contenders, size, rounded)


def compact(name: str) -> Case:
    """On bfloat16 weights and gradients. Optax's step is in float32."""
    wide, grads, size = model("transformer")
    params, half = optax.tree.cast((wide, grads), jnp.bfloat16)
    contenders = {
        OURS: harness.optimizer(COMPACT[name], params, [half]),
        "optax": harness.optimizer(CLIPPED[1], wide, [grads]),
    }
    return Case(contenders, size, rounded=True)


def stock_loss_scale(inner: Any) -> Any:
    """The nearest that optax has. The scale is fixed, which is if anything cheaper."""
    unscale = optax.stateless(
        lambda grads, _: jax.tree.map(lambda g: g.astype(jnp.float32) / 2**14, grads)
    )
    return optax.chain(unscale, optax.apply_if_finite(inner, 100))


def deberta_steps() -> tuple[Any, Any, Callable]:
    """Our optimizer, optax's, and optax's step.

    The weights are float16. Optax keeps the fast and slow ones in float32, and casts a copy.
    """
    ours = optaxx.recipes.deberta(0, learning_rate=1e-3, fp16=True, lookahead_k=5)
    adamw = optax.adamw(1e-3, eps=1e-6, weight_decay=0.01)
    stock = optax.lookahead(
        stock_loss_scale(optax.chain(optax.clip_by_global_norm(1.0), adamw)), 5, 0.5
    )

    def init(half: Any) -> Any:
        """DeBERTa has no bias correction, and nor has optax after a million steps."""
        master = optax.LookaheadParams(*(optax.tree.cast(half, jnp.float32) for _ in range(2)))
        return master, optax.tree.set(stock.init(master), count=jnp.int32(10**6))

    def step(_: Any, state: Any, grads: Any) -> Any:
        master, state = harness.stepper(stock)(*state, grads)
        return optax.tree.cast(master.fast, jnp.float16), (master, state)

    return ours, stock._replace(init=init), step


def deberta() -> Case:
    wide, grads, size = model("transformer", jnp.float16)
    half, (ours, stock, step) = optax.tree.cast(wide, jnp.float16), deberta_steps()
    contenders = {
        OURS: harness.optimizer(ours, half, [grads]),
        "optax": harness.jitted(step, stock, half, [grads], lambda _, state: state[0].fast),
    }
    return Case(contenders, size)


ADAMW = optaxx.adam(weight_decay=0.01), optax.adamw(1e-3, weight_decay=0.01)
BFLOAT16_STATE = optaxx.adam(weight_decay=0.01, state_dtype=jnp.bfloat16), ADAMW[1]
CLIPPED = (
    optax.chain(optaxx.clip_by_global_norm(1.0), ADAMW[0]),
    optax.chain(optax.clip_by_global_norm(1.0), ADAMW[1]),
)
SCALED = optaxx.dynamic_loss_scale(CLIPPED[0]), stock_loss_scale(CLIPPED[1])
LAMB = optaxx.lamb(weight_decay=0.01), optax.lamb(1e-3, weight_decay=0.01)
MUON = optaxx.muon(0.02), optax.contrib.muon(0.02)
_INT8 = optax.chain(
    optaxx.clip_by_global_norm(1.0), optaxx.adam(weight_decay=0.01, state_dtype=jnp.int8)
)
COMPACT = {  # For bfloat16 weights and gradients.
    "32-bit weights, bfloat16 state": optaxx.skip_nonfinite(
        optaxx.master_weights(optax.chain(optaxx.clip_by_global_norm(1.0), BFLOAT16_STATE[0]))
    ),
    "24-bit weights, int8 state": optaxx.skip_nonfinite(optaxx.master_weights(_INT8, bits=24)),
    "Stochastic rounding, int8 state": optaxx.skip_nonfinite(optaxx.stochastic_rounding(_INT8)),
}
ANY_RULE = {  # For float32 weights.
    f"{name}, compact_state": (optaxx.compact_state(tx), tx)
    for name, tx in (
        ("Lion", optax.lion(1e-3)),
        ("AdaBelief", optax.adabelief(1e-3)),
        ("Adan", optax.adan(1e-3)),
    )
}

_scaled = partial(compare, *SCALED, dtype=jnp.float16, clip=True, scaler=True)

CASES = {
    "AdamW": partial(compare, *ADAMW, clip=False),
    "AdamW, bfloat16 state": partial(compare, *BFLOAT16_STATE),
    "Clip + AdamW": partial(compare, *CLIPPED, clip=True),
    "Float16 step": _scaled,
    "Float16 step, odd shapes": partial(_scaled, tree="odd shapes"),
    "Float16 step, convolutions": partial(_scaled, tree="convolutions"),
    "LAMB": partial(compare, *LAMB),
    "Muon": partial(compare, *MUON, tree="a transformer's matrices"),
    "DeBERTa recipe, float16, lookahead": deberta,
    **{k: partial(compact, k) for k in COMPACT if "int8" in k},
    **{k: partial(compare, *both, rounded=True) for k, both in ANY_RULE.items()},
}
