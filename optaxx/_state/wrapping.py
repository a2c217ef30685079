"""Between our typed functions and optax's untyped pair of them."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Protocol, TypeAlias, TypeVar, cast

import jax
import optax

from optaxx._arguments import is_zero
from optaxx._state.checks import link_order
from optaxx._state.checks.link_order import Update
from optaxx._state.checks.order_check import check_rounding
from optaxx._tables.arithmetic import scaled
from optaxx._tables.indexed_slices import Leaf
from optaxx._trees import flax_boxes, masks
from optaxx._trees.leaves import Leaves
from optaxx._types import Scalar, Tree

S = TypeVar("S")

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps


class Inner(Protocol):
    """The transformation inside a wrapper."""

    def init(self, params: Tree, /) -> Tree: ...

    def update(
        self, updates: Tree, state: Tree, params: Tree = None, /, **extra: object
    ) -> tuple[Tree, Tree]: ...


def transformation(init: Callable[[Tree], S], update: Update[S], name: str = "") -> Transformation:
    """Pairs the two functions, which must agree on the type of the state.

    The name shows in a profile of a step, and in `explain`. What is only a part of a link has none.
    """
    update = link_order.passing_notes_on(update)
    return Transformation(
        cast(optax.TransformInitFn, lambda params: init(flax_boxes.read_mutable(params))),
        cast(optax.TransformUpdateExtraArgsFn, _named(name, update) if name else update),
    )


def _named(name: str, update: Update[S]) -> Update[S]:
    def named_update(
        updates: Tree, state: S, params: Tree = None, **extra: object
    ) -> tuple[Tree, S]:
        with jax.named_scope(name):
            return update(updates, state, params, **extra)

    return named_update


def name_of_link(frame: FrameType) -> str | None:
    """Returns the name of one of our links, if this is a call of its `update`."""
    is_ours = frame.f_globals is globals() and frame.f_code.co_name == "named_update"
    return frame.f_locals["name"] if is_ours else None


def as_transformation(name: str, value: Optimizer) -> Transformation:
    """Checks an argument that should be a transformation, and makes it take keywords."""
    if isinstance(value, optax.MultiSteps):  # It forwards keywords, but does not say so.
        return Transformation._make(value.gradient_transformation())
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be a gradient transformation, such as adam(1e-3), got {value!r}."
        )
    return optax.with_extra_args_support(value)


def as_inner(name: str, value: Optimizer) -> Inner:
    """Like `as_transformation`, typed to take any tree. Optax's types take only arrays."""
    tx = cast(Inner, as_transformation(name, value))

    def init(params: Tree) -> Tree:
        return check_rounding(tx.init(params), params)

    update = link_order.passing_notes_in(tx.update)
    return cast(Inner, Transformation._make([init, update]))


def stateless(
    name: str, fn: Callable[[Leaves], Iterable[Leaf]], **named_masks: masks.Mask
) -> optax.GradientTransformationExtraArgs:
    """Replaces the leaves by `fn(leaves)`. Its `init` checks the masks."""

    def init(params: Tree) -> optax.EmptyState:
        for argument, mask in named_masks.items():
            masks.select(argument, mask, params)
        return optax.EmptyState()

    def update(
        updates: Tree, state: optax.EmptyState, params: Tree = None, **extra: object
    ) -> tuple[Tree, optax.EmptyState]:
        leaves = Leaves(updates, params)
        return leaves.replace(fn(leaves)), state

    return transformation(init, update, name)


def scale(factor: Scalar) -> optax.GradientTransformationExtraArgs:
    """Like `optax.scale`, for sparse and half-precision leaves too."""
    return stateless(
        "" if is_zero(factor - 1) else "scale",
        lambda leaves: leaves.only_gradients(scaled(x, factor) for x in leaves),
    )
