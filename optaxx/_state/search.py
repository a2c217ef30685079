"""Finding states inside an optimizer's state."""

import collections
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import jax

from optaxx._state import base, optax_traits
from optaxx._state.traits import Does, Holds, Traits
from optaxx._trees import flax_boxes, paths
from optaxx._types import T, Tree

S = TypeVar("S")
Route = tuple[tuple[Tree, int], ...]


class Found(NamedTuple, Generic[S]):
    """A state, and the nodes around it, outermost first, each with the child taken."""

    state: S
    route: Route

    def around(self) -> list[Tree]:
        """Returns the states that hold this one."""
        return [node for node, _ in self.route]

    def is_inside(self, does: Does) -> bool:
        """Whether a transformation around this one does any of these things."""
        return any(traits_of(node).does & does for node in self.around())

    def earlier(self) -> list[Tree]:
        """Returns the states of the transformations before this one, in every enclosing chain."""
        states = []
        for node, place in self.route:
            if _is_chain(node):
                states += _children(node)[:place]
        return states

    def later(self) -> list[Tree]:
        """Returns the states of the transformations after this one, in every enclosing chain."""
        states = []
        for node, place in self.route:
            if _is_chain(node):
                states += _children(node)[place + 1 :]
        return states

    def path(self) -> paths.Path:
        """Returns the way to this state, as `paths.flatten` would give it."""
        words: paths.Path = ()
        for node, place in self.route:
            keys, _ = paths.children(node)[place]
            words += keys
        return words


class Field(NamedTuple):
    """A field of a state that holds arrays, and no further state."""

    state: Tree  # It is `None` for a custom transformation that keeps bare arrays.
    name: str
    tree: Tree


def traits_of(node: Tree) -> Traits:
    """Returns what is known of a state, or of a container that holds states."""
    if base.is_ours(node):
        return node.traits()
    if _is_chain(node) or flax_boxes.is_a(node, "flax.", ("TrainState", "Optimizer")):
        return Traits()
    if type(node) in (dict, list):
        return Traits(Does.COVERS_SOME if len(_children(node)) > 1 else Does.NOTHING)
    return optax_traits.traits_of(node)


def holds(state: Tree, field: str) -> Holds:
    """Returns what a field of a state holds."""
    if base.is_ours(state):
        return base.declared(type(state))[field]
    return optax_traits.holds(state, field)


def find(opt_state: Tree, kinds: type[S] | tuple[type[S], ...] = tuple) -> list[Found[S]]:
    """Returns every state of these types, outermost first, without Flax's boxes."""
    nodes = walk(flax_boxes.unbox(opt_state))
    return [Found(node, route) for node, route in nodes if isinstance(node, kinds)]


def rewrite(opt_state: T, kinds: type[S] | tuple[type[S], ...], fn: Callable[[S], S]) -> T:
    """Returns `opt_state` with `fn` applied to every state of these types, innermost first."""

    def visit(node: Tree) -> Tree:
        def is_kind(x: Tree) -> bool:
            return x is not node and isinstance(x, kinds)

        new = jax.tree.map(lambda x: visit(x) if is_kind(x) else x, node, is_leaf=is_kind)
        return fn(new) if isinstance(new, kinds) else new

    return flax_boxes.rebox(visit(flax_boxes.unbox(opt_state)), opt_state)


def map_fields(fn: Callable[[Field], Tree], node: Tree) -> Tree:
    """Returns a state with each `Field` replaced by `fn` of it. They come in the leaves' order."""
    if not paths.has_state(node):
        return fn(Field(None, "", node))
    if not paths.is_state(node):
        return jax.tree.map(lambda x: map_fields(fn, x), node, is_leaf=lambda x: x is not node)

    new = []
    for name, tree in paths.fields_of(node).items():
        if paths.has_state(tree):
            new.append(map_fields(fn, tree))
        else:
            new.append(fn(Field(node, name, tree)))
    return base.rebuilt(node, new)


def fields(opt_state: Tree) -> list[Field]:
    """Returns every `Field`, in the leaves' order."""
    found = []
    map_fields(found.append, opt_state)
    return found


def within(opt_state: Tree, test: Callable[[Tree], bool]) -> list[bool]:
    """Returns whether each leaf of `opt_state` is in a state that passes `test`."""
    flags = []
    for node in jax.tree.leaves(opt_state, is_leaf=test):
        flags += [test(node)] * len(jax.tree.leaves(node))
    return flags


def walk(node: Tree, route: Route = ()) -> Iterator[tuple[Tree, Route]]:
    """Yields every tuple in a tree, outermost first, as the very object that it is."""
    if isinstance(node, tuple):
        yield node, route
    for place, child in enumerate(_children(node)):
        yield from walk(child, (*route, (node, place)))


def _children(node: Tree) -> list[Tree]:
    if paths.is_leaf(node):
        return []
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    return [child for child in children if child is not node]


def _is_chain(node: Tree) -> bool:
    """Whether a node is the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, collections.OrderedDict)
