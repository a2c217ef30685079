"""Fine-tunes every weight of DistilGPT2, with `train_step` and with `step_in_backward`.

The model, the speeches and what they need are those of `compact.py`. The model is not changed.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from compact import Params, batches, loss, pretrained

import optaxx

STACKED = r"^h\."  # GPT-2's name for its layers.


def peak_megabytes(program: jax.stages.Compiled) -> float:
    """Returns what the compiler reserves for the weights, the state and the scratch together."""
    memory = program.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes + results) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--held-out", type=int, default=32, help="batches to evaluate on")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()

    weights = pretrained()
    data, held_out = batches(args.steps, args.held_out)
    schedule = optax.linear_schedule(args.learning_rate, 0, args.steps)
    rule = optaxx.adam(schedule, weight_decay=0.01, state_dtype=jnp.int8)
    clip = optaxx.clip_by_global_norm(1.0)
    tx = optaxx.skip_nonfinite(optax.chain(clip, optaxx.per_layer(rule, STACKED)))
    evaluate = jax.jit(loss)

    def held_out_loss(params: Params) -> float:
        return float(np.mean([evaluate(params, ids) for ids in held_out]))

    print(f"Before: {held_out_loss(jax.device_put(weights)):.4f}")
    print("step             held-out loss   peak, MB   seconds")
    for make in optaxx.train_step, optaxx.step_in_backward:
        params = jax.tree.map(jnp.array, weights)
        state = jax.jit(tx.init)(params)
        step = jax.jit(make(loss, tx), donate_argnums=(0, 1))
        program = step.lower(params, state, data[0]).compile()

        began = time.perf_counter()
        for ids in data:
            params, state, *_ = jax.block_until_ready(program(params, state, ids))
        seconds = time.perf_counter() - began
        peak = peak_megabytes(program)
        print(f"{make.__name__:16} {held_out_loss(params):13.4f} {peak:10.0f} {seconds:9.0f}")


if __name__ == "__main__":
    main()
