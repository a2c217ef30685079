"""Skipping a step whose gradients are not finite."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxx._dtypes import is_float8
from optaxx._precision.storage import formats
from optaxx._state import hints
from optaxx._state.checks.order_check import check_order
from optaxx._state.classes import SkipState
from optaxx._state.microbatches import Microbatch, has_gradient
from optaxx._state.skipped_step import Skip
from optaxx._state.wrapping import Inner, as_inner, transformation
from optaxx._tables.arithmetic import coalesced, scaled, zeroed_if
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree


def skip_nonfinite(
    inner: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Skips any step whose gradient norm is not finite. Put it outermost.

    A skipped step gives zero updates and leaves the state of `inner` as it was. Unlike
    `optax.apply_if_finite`, it never gives up and applies the NaNs. Gradients so large
    that their squares overflow (about 1e19 in float32) are skipped too, as they would
    ruin a second moment. For float16, use `dynamic_loss_scale`, which includes this.

    Args:
        inner: Any transformation. It gets gradients in float32 or wider.

    Returns:
        A gradient transformation.

    Raises:
        ValueError: In `init`, if `inner` holds a loss scale.

    Examples:
        >>> tx, w = skip_nonfinite(optaxx.sgd(1.0)), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(w), w)
        >>> print(updates, optaxx.metrics(state)["skipped"])
        [0. 0.] True
    """
    checked = as_inner("inner", inner)

    def update(
        updates: Tree, state: SkipState, params: Tree = None, **extra: object
    ) -> tuple[Tree, SkipState]:
        return guarded_update(checked, updates, state, params, extra, unscale=1.0)

    return transformation(lambda params: guarded_init(checked, params), update, "skip_nonfinite")


def guarded_init(inner: Inner, params: Tree) -> SkipState:
    """Returns the state of a run with no skips yet."""
    state = SkipState(
        skipped=jnp.zeros((), bool),
        skipped_steps=jnp.zeros((), jnp.int32),
        grad_norm=jnp.zeros((), jnp.float32),
        inner_state=formats.init_wide(inner.init, params),
    )
    return check_order(state)


def guarded_update(
    inner: Inner,
    updates: Tree,
    state: SkipState,
    params: Tree,
    extra: dict[str, object],
    *,
    unscale: Scalar,
) -> tuple[Tree, SkipState]:
    """Runs `inner` on `updates * unscale`, and undoes it if they are not finite."""
    leaves = Leaves(updates, params)
    raw = [coalesced(g) for g in leaves]
    squares = [square * unscale * unscale for square in norms.sums_of_squares(raw)]
    norm = norms.norm([*itertools.compress(squares, leaves.are_gradients)])
    is_judged = has_gradient(state.inner_state, extra)
    overflow = ~jnp.isfinite(norm) & is_judged
    norm = jnp.where(is_judged, norm, state.grad_norm)

    grads = Measured(leaves, leaves.only_gradients(scaled(g, unscale) for g in raw), squares)
    out, inner_state = update_unless(overflow, inner, grads, state.inner_state, params, extra)
    skips = jnp.where(overflow, optax.safe_increment(state.skipped_steps), state.skipped_steps)
    return out, SkipState(overflow, skips, norm.astype(jnp.float32), inner_state)


class Measured(NamedTuple):
    """The gradients that a guard passes on, in the order of `leaves`, and their squared norms."""

    leaves: Leaves
    values: list[Leaf]
    squares: list[jax.Array]


def update_unless(
    bad: jax.Array,
    inner: Inner,
    grads: Measured,
    state: Tree,
    params: Tree,
    extra: dict[str, object],
    *,
    outside: jax.Array | None = None,
) -> tuple[Tree, Tree]:
    """Takes a step of `inner`. For a `bad` gradient, it returns zeros and the state as it was.

    The same goes for a step that a guard further `outside` skips.
    """
    leaves, values, squares = grads
    undone = bad
    batch = Microbatch.bound_for(state, extra)
    if batch:
        # A bad microbatch that ends its window is not undone. It goes in as one of weight 0.
        undone = bad & ~batch.flush
        is_empty = bad | (batch.weight == 0)
        values = leaves.only_gradients(zeroed_if(is_empty, g) for g in values)
        squares = [jnp.where(is_empty, 0, square) for square in squares]
        extra = {**extra, "weight": jnp.where(is_empty, 0, batch.weight)}
    if outside is not None:
        undone |= outside

    known = itertools.compress(zip(values, squares, strict=True), leaves.are_gradients)
    with hints.SQUARES.holding(known), Skip(undone).told_to(state) as undo:
        out, new_state = inner.update(leaves.replace(values), state, params, **extra)

    # The update of a frozen float8 leaf is zero already, and could not be added if widened.
    steps = Leaves(out)
    out = steps.replace(x if is_float8(x) else zeroed_if(undone, x) for x in steps)
    return out, undo(new_state)
