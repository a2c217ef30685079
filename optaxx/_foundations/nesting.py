"""Finding states inside an optimizer's state, and refusing orders that would be wrong."""

import collections
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import jax

from optaxx._foundations import boxes, notes, paths, stock
from optaxx._foundations.traits import Ban, Does, Traits
from optaxx._foundations.types import T, Tree

S = TypeVar("S")
Route = tuple[tuple[Tree, int], ...]


class Found(NamedTuple, Generic[S]):
    """A state, and the nodes around it, outermost first, each with the child taken."""

    state: S
    route: Route

    def around(self) -> list[Tree]:
        """The states that hold this one."""
        return [node for node, _ in self.route]

    def before(self) -> list[Tree]:
        """The states of the transformations before this one, in every enclosing chain."""
        return [x for node, i in self.route if _is_chain(node) for x in _children(node)[:i]]

    def after(self) -> list[Tree]:
        """The states of the transformations after this one, in every enclosing chain."""
        return [x for node, i in self.route if _is_chain(node) for x in _children(node)[i + 1 :]]


def traits_of(node: Tree) -> Traits:
    """What is known of a state, or of a container that holds states."""
    if notes.is_ours(node):
        return node.traits()
    if _is_chain(node) or boxes.is_a(node, "flax.", ("TrainState", "Optimizer")):
        return Traits()
    if type(node) in (dict, list):
        return Traits(Does.COVERS_SOME if len(_children(node)) > 1 else Does.NOTHING)
    return stock.traits_of(node)


def find(opt_state: Tree, kinds: type[S] | tuple[type[S], ...] = tuple) -> list[Found[S]]:
    """Every state of these types, outermost first, without Flax's boxes."""
    walk = _walk(boxes.unbox(opt_state), ())
    return [Found(x, route) for x, route in walk if isinstance(x, kinds)]


def rewrite(opt_state: T, kinds: type[S] | tuple[type[S], ...], fn: Callable[[S], S]) -> T:
    """`opt_state` with `fn` applied to every state of these types, innermost first."""

    def visit(node: Tree) -> Tree:
        def is_kind(x: Tree) -> bool:
            return x is not node and isinstance(x, kinds)

        new = jax.tree.map(lambda x: visit(x) if is_kind(x) else x, node, is_leaf=is_kind)
        return fn(new) if isinstance(new, kinds) else new

    return boxes.rebox(visit(boxes.unbox(opt_state)), opt_state)


def within(opt_state: Tree, test: Callable[[Tree], bool]) -> list[bool]:
    """For each leaf of `opt_state`, whether it is in a state that passes `test`."""
    parts = jax.tree.leaves(opt_state, is_leaf=test)
    return [test(part) for part in parts for _ in jax.tree.leaves(part)]


def check_order(opt_state: T, *, using: tuple[type, ...] = ()) -> T:
    """Returns `opt_state`, or raises if any state in it has a neighbour that it bans.

    States of the types in `using` are about to be read, so their `bans_in_use` count too.
    """
    for found in find(opt_state, notes.State):
        traits = found.state.traits()
        for ban in traits.bans + (traits.bans_in_use if isinstance(found.state, using) else ()):
            if any(traits_of(x).does & ban.unless_around for x in found.around()):
                continue
            for other in _neighbours(found, ban):
                if ban.what is None or traits_of(other).does & ban.what:
                    raise ValueError(ban.message.format(type(other).__name__))
    return opt_state


def _neighbours(found: Found[notes.State], ban: Ban) -> list[Tree]:
    if ban.where == "around":
        return found.around()
    near = {"inside": list(found.state), "before": found.before(), "after": found.after()}[
        ban.where
    ]
    return near if ban.what is None else [x for part in near for x, _ in _walk(part, ())]


def _walk(node: Tree, route: Route) -> Iterator[tuple[Tree, Route]]:
    if isinstance(node, tuple):
        yield node, route
    for i, child in enumerate(_children(node)):
        yield from _walk(child, (*route, (node, i)))


def _children(node: Tree) -> list[Tree]:
    if paths.is_leaf(node):
        return []
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    return [child for child in children if child is not node]


def _is_chain(node: Tree) -> bool:
    """Whether a node is the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, collections.OrderedDict)
