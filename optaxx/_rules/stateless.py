"""Links with no state."""

from collections.abc import Callable, Iterable
from typing import Any

import optax

from optaxx._foundations import masks
from optaxx._foundations.checks import Scalar
from optaxx._foundations.guard import Guard
from optaxx._foundations.leaves import Leaves
from optaxx._foundations.slices import scaled


def stateless(
    fn: Callable[[Leaves, Guard], Iterable[Any]], mask: masks.Mask = None
) -> optax.GradientTransformationExtraArgs:
    """A link that replaces the leaves by `fn(leaves, guard)`; `init` tries out its mask."""

    def init(params: optax.Params) -> optax.EmptyState:
        masks.select("mask", mask, params)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        leaves = Leaves(updates, params)
        return leaves.replace(fn(leaves, Guard.of(extra))), state

    return optax.GradientTransformationExtraArgs(init, update)


def scale(factor: Scalar) -> optax.GradientTransformationExtraArgs:
    """`optax.scale`, for sparse and half-precision leaves too."""
    return stateless(lambda leaves, _: (scaled(x, factor) for x in leaves))
