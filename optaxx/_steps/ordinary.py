"""The step that an expert would write by hand. `step_in_backward` runs this one too."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import optax

from optaxx._gradients import interpreter
from optaxx._gradients.sparse.value_and_grad import sparse_value_and_grad
from optaxx._precision.guards.loss_scale import scale_loss
from optaxx._precision.guards.skipping import Measured, update_unless
from optaxx._rules.clipping import clip_factor
from optaxx._sparse.deferred.catch_up import catch_up
from optaxx._state import classes, search
from optaxx._state.wrapping import Inner
from optaxx._tables.arithmetic import scaled
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import norms
from optaxx._trees.leaves import Leaves
from optaxx._trees.masks import Mask
from optaxx._types import Scalar, Tree

Loss: TypeAlias = Callable[[Tree], Tree]
"""The user's function, of the weights alone."""

_LINE_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


class Gradient(NamedTuple):
    """A gradient, and the point at which it was taken, where any deferred rows have caught up."""

    weights: Tree
    state: Tree
    result: Tree  # Of the loss function, unscaled.
    grads: Tree  # Of the scaled loss.


class Outcome(NamedTuple):
    weights: Tree
    state: Tree
    result: Tree
    norm: jax.Array


@dataclasses.dataclass(frozen=True)
class Step:
    """The two halves of a step. The fields are the arguments of `step_in_backward`."""

    tx: Inner
    sparse: Mask
    has_aux: bool
    max_norm: Scalar | None = None

    def gradient(self, loss: Loss, weights: Tree, state: Tree, seed: Scalar = 1.0) -> Gradient:
        """Differentiates the scaled loss. The whole backward pass is computed from `seed`."""

        def scaled_loss(weights: Tree) -> tuple[jax.Array, Tree]:
            result = loss(weights)
            return scale_loss(self._value_in(result), state) * seed, result

        if self.sparse is None:
            value_and_grad = jax.value_and_grad(scaled_loss, has_aux=True)
        else:
            value_and_grad = sparse_value_and_grad(scaled_loss, self.sparse, has_aux=True)

        (_, result), grads = value_and_grad(weights)
        if not search.find(state, classes.DEFERRED):
            return Gradient(weights, state, result, grads)

        # Only the ids of that first gradient are used, so the rest of it is never computed.
        current_weights, current_state = catch_up(weights, state, grads)
        (_, result), grads = value_and_grad(current_weights)
        return Gradient(current_weights, current_state, result, grads)

    def apply(self, loss: Loss, gradient: Gradient) -> Outcome:
        """Updates the weights and the state, and measures the gradient."""
        weights, state, result, grads = gradient
        unscale = 1 / scale_loss(1.0, state)
        leaves = Leaves(grads, weights)

        extra: dict[str, object] = {"value": self._value_in(result)}
        if search.find(state, _LINE_SEARCHES):
            extra["grad"] = leaves.replace(scaled(g, unscale) for g in leaves)
            extra["value_fn"] = lambda weights: self._value_in(loss(weights))

        def update(grads: list[Leaf]) -> tuple[Tree, Tree]:
            return self.tx.update(leaves.replace(grads), state, weights, **extra)

        # A leaf is frozen if the chain never reads its gradient. This is the formula of the guards,
        # so that XLA computes one norm for both.
        is_read = interpreter.are_read(update, list(leaves))
        is_counted = map(min, is_read, leaves.are_gradients)
        squares = [square * unscale * unscale for square in norms.sums_of_squares(leaves)]
        norm = norms.norm(list(itertools.compress(squares, is_counted)))

        if self.max_norm is None:
            updates, new_state = update(list(leaves))
        else:
            factor = clip_factor(norm, self.max_norm)
            clipped = Measured(
                leaves=leaves,
                values=leaves.only_gradients(scaled(g, factor) for g in leaves),
                squares=[square * factor**2 for square in squares],
            )
            is_bad = ~jnp.isfinite(norm)
            updates, new_state = update_unless(is_bad, self.tx, clipped, state, weights, extra)
        moved = optax.apply_updates(cast(optax.Params, weights), cast(optax.Updates, updates))
        return Outcome(moved, new_state, result, norm)

    def _value_in(self, result: Tree) -> jax.Array:
        is_a_pair = isinstance(result, tuple | list) and len(result) == 2
        value = cast(tuple[Tree, Tree], result)[0] if is_a_pair else result
        if self.has_aux != is_a_pair or not jnp.isscalar(value):
            raise TypeError(
                "fun must return a scalar, or with has_aux=True a pair (scalar, aux). Here has_aux "
                f"is {self.has_aux}, and it returned the shapes {jax.tree.map(jnp.shape, result)}."
            )
        return cast(jax.Array, value)
