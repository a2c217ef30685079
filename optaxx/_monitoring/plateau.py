"""Shrinking the learning rate when evaluations stop improving."""

from __future__ import annotations

from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optaxx._arguments import check_choice, check_number
from optaxx._monitoring import progress
from optaxx._state import search
from optaxx._state.base import check_state
from optaxx._state.checks import link_order
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import PlateauState
from optaxx._state.wrapping import transformation
from optaxx._tables.arithmetic import scaled
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, T, Tree


class _Report(Protocol):
    def __call__(self, opt_state: T, value: ArrayLike, *, may_shrink: ArrayLike = True) -> T: ...


class Plateau(optax.GradientTransformationExtraArgs):
    """What `scale_on_plateau` returns: a transformation with a third function, `report`."""

    report: _Report


def scale_on_plateau(
    patience: int | jax.Array | None = 5,
    factor: Scalar = 0.1,
    *,
    mode: str = "min",
    min_scale: Scalar = 0.0,
    min_delta: Scalar = 0.0,
) -> Plateau:
    """Multiplies the updates by a scale that shrinks when evaluations stop improving.

    Chain it after the optimizer. With half-precision weights, put that chain inside
    `stochastic_rounding` or `master_weights`. After each evaluation, call
    `opt_state = plateau.report(opt_state, value)` with the state of the whole optimizer:

    ```
    since_best = 0 if value beats the best by more than min_delta else since_best + 1
    if since_best > patience:  scale = max(scale*factor, min_scale)
    ```

    So, as in pytorch_translate, it shrinks again at every further bad evaluation. With
    `may_shrink=False` a report leaves the scale alone. Unlike `optax.contrib.reduce_on_plateau`, it
    needs nothing on ordinary steps, and takes values of either sign.

    Args:
        patience: The bad evaluations to put up with; `None` for any number.
        factor: In (0, 1].
        mode: `"min"` if lower values are better, else `"max"`.
        min_scale: The floor.
        min_delta: A smaller gain is no improvement, and does not become the best.

    Returns:
        A gradient transformation that also has `report`.

    Raises:
        ValueError: If an argument is out of range, or `report` gets a state that does not
            hold exactly one `scale_on_plateau`.

    Examples:
        >>> plateau = scale_on_plateau(patience=1, factor=0.5)
        >>> state = optax.chain(optaxx.sgd(1.0), plateau).init(jnp.ones(1))
        >>> for loss in (3.0, 3.0, 3.5):
        ...     state = plateau.report(state, loss)
        >>> print(optaxx.metrics(state)["learning_rate"])
        0.5
    """
    patience = progress.check_patience("patience", patience)
    factor = check_number("factor", factor, above=0, at_most=1)
    min_scale = check_number("min_scale", min_scale, at_least=0, at_most=1)
    min_delta = check_number("min_delta", min_delta, at_least=0)
    check_choice("mode", mode, ("min", "max"))

    def init(params: Tree) -> PlateauState:
        return PlateauState(jnp.ones((), jnp.float32), progress.start(mode))

    def update(
        updates: Tree, state: PlateauState, params: Tree = None, **extra: object
    ) -> tuple[Tree, PlateauState]:
        leaves = Leaves(updates, params)
        link_order.check_change("scale_on_plateau", leaves)
        return leaves.replace(scaled(x, state.scale) for x in leaves), state

    def report(opt_state: T, value: ArrayLike, *, may_shrink: ArrayLike = True) -> T:
        check_state(opt_state)
        check_order(opt_state)
        found = len(search.find(opt_state, PlateauState))
        if found != 1:
            raise ValueError(f"opt_state must hold one scale_on_plateau, but has {found}.")

        def advance(state: PlateauState) -> PlateauState:
            now = progress.record(state.progress, "value", value, mode, min_delta)
            shrink = progress.exceeds(now.since_best, patience) & may_shrink
            smaller = jnp.maximum(state.scale * factor, min_scale).astype(jnp.float32)
            return PlateauState(jnp.where(shrink, smaller, state.scale), now)

        return search.rewrite(opt_state, PlateauState, advance)

    plateau = Plateau(*transformation(init, update, "scale_on_plateau"))
    plateau.report = report
    return plateau
