"""Timing contenders in turn, so that all of them meet the same noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxx

OURS = "optaxx"
_CHECKED_STEPS = 3
_SAMPLE = 2**22  # About how many of a leaf's weights are compared.


class Contender(NamedTuple):
    """One side's step, and the weights that it has reached."""

    step: Callable[[], object]  # Returns once the work is done.
    weights: Callable[[], Sequence[Any]]
    scratch: int | None = None


class Case(NamedTuple):
    """Contenders by name, ours first."""

    contenders: dict[str, Contender]
    model_bytes: int
    rounded: bool = False  # Whether some of them round their weights at random.


def stream(batches: Sequence[Any]) -> Iterator[Any]:
    """The batches in a cycle. The checked steps repeat the first, so lazy equals dense."""
    return itertools.chain([batches[0]] * _CHECKED_STEPS, itertools.cycle(batches))


def jitted(
    step: Callable,
    tx: Any,
    params: Any,
    batches: Sequence[Any],
    weights: Callable = optaxx.get_master_weights,
) -> Contender:
    """`step(params, state, batch)`, donated. It returns those two, and then any other results."""
    carry = [jax.tree.map(jnp.copy, params), tx.init(params)]
    donating = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    compiled = donating.lower(*carry, batches[0]).compile()
    upcoming = stream(batches)

    def run() -> None:
        carry[:] = jax.block_until_ready(compiled(*carry, next(upcoming)))[:2]

    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Contender(run, lambda: jax.tree.leaves(weights(*carry)), scratch)


def stepper(tx: Any) -> Callable:
    """The update and its application."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def optimizer(tx: Any, params: Any, grads: Sequence[Any]) -> Contender:
    return jitted(stepper(tx), tx, params, grads)


def check(case: Case) -> None:
    """Raises unless a few steps move every contender's weights as they move ours."""
    moves = {name: _move(x) for name, x in case.contenders.items()}
    if case.rounded:  # The noise of rounding is not along optax's step, so compare that part.
        moves = {name: np.vdot(move, moves["optax"]) for name, move in moves.items()}
    for name, move in moves.items():
        error = np.linalg.norm(move - moves[OURS]) / np.linalg.norm(move)
        if not error < 0.01:
            raise ValueError(f"{name} does other work than {OURS}: steps differ by {error:.1%}.")


def warm_up(case: Case) -> None:
    """Takes the steps of `check`, and compares nothing."""
    for contender in case.contenders.values():
        for _ in range(_CHECKED_STEPS):
            contender.step()


def _move(contender: Contender) -> np.ndarray:
    def sample() -> np.ndarray:
        leaves = [np.asarray(x) for x in contender.weights()]
        return np.concatenate([x[:: x.size // _SAMPLE + 1].ravel() for x in leaves], dtype=float)

    before = sample()
    for _ in range(_CHECKED_STEPS):
        contender.step()
    return sample() - before


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Seconds a step, in each round. A turn lasts at least 0.2 s, and gives its median."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # Lets the previous contender's threads stop spinning.
            turn: list[float] = []
            while sum(turn) < 0.2:
                start = time.perf_counter()
                contender.step()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return times
