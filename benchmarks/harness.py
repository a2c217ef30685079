"""Timing contenders in turn, so that all of them meet the same noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class Contender(NamedTuple):
    step: Callable[[], object]  # Returns once the work is done.
    temporaries: int | None = None


class Case(NamedTuple):
    """Contenders by name, ours first, and the bytes that a step cannot avoid moving."""

    contenders: dict[str, Contender]
    model_bytes: int
    floor_bytes: int | None = None


def jitted(step: Callable, tx: Any, params: Any, inputs: Sequence[Any]) -> Contender:
    """`step(params, state, input)`, donated, cycling through `inputs`."""
    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    donating = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    compiled = donating.lower(*carry, inputs[0]).compile()
    stream = itertools.cycle(inputs)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(*carry, next(stream)))

    return Contender(run, compiled.memory_analysis().temp_size_in_bytes)


def stepper(tx: Any) -> Callable:
    """The update and its application."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def optimizer(tx: Any, params: Any, grads: Sequence[Any]) -> Contender:
    return jitted(stepper(tx), tx, params, grads)


def measure(
    contenders: dict[str, Contender], rounds: int, warm_up: int = 1
) -> dict[str, list[float]]:
    """Seconds a step, in each round. A turn lasts at least 0.2 s, and gives its median."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # Lets the previous contender's threads stop spinning.
            turn: list[float] = []
            while sum(turn) < 0.2:
                start = time.perf_counter()
                contender.step()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def bandwidth() -> float:
    """Bytes a second, read plus written, of adding one large array to another in place."""
    x, y = jnp.zeros(2**26), jnp.ones(2**26)
    add = jitted(lambda x, state, y: (x + y, state), optax.identity(), x, [y])
    return 3 * x.nbytes / statistics.median(measure({"add": add}, 7)["add"])
