"""Finding states inside a chain's state, and refusing orders that would be wrong."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from optaxx._foundations import paths, states


class Found(NamedTuple):
    """A state, and the tuples around it, outermost first, each with the index taken."""

    state: Any
    around: tuple[tuple[tuple[Any, ...], int], ...]

    def inside(self, kinds: Any) -> list[Any]:
        """The enclosing states of these types."""
        return [parent for parent, _ in self.around if isinstance(parent, kinds)]

    def earlier_links(self) -> list[Any]:
        """The states of the links before this one, in every enclosing chain."""
        return [x for chain, i in self.around if type(chain) is tuple for x in chain[:i]]

    def later_links(self) -> list[Any]:
        """The states of the links after this one, in every enclosing chain."""
        chains = [(chain, i) for chain, i in self.around if type(chain) is tuple]
        return [x for chain, i in chains for x in chain[i + 1 :]]


def find(opt_state: Any, kinds: Any) -> list[Found]:
    """Every state of these types, outermost first, without Flax's boxes."""
    return [f for f in _walk(paths.unbox(opt_state), ()) if isinstance(f.state, kinds)]


def rewrite(opt_state: Any, kinds: Any, fn: Callable[[Any], Any]) -> Any:
    """`opt_state` with `fn` applied to every state of these types, innermost first."""

    def visit(node: Any) -> Any:
        def is_kind(x: Any) -> bool:
            return x is not node and isinstance(x, kinds)

        new = jax.tree.map(lambda x: visit(x) if is_kind(x) else x, node, is_leaf=is_kind)
        return fn(new) if isinstance(new, kinds) else new

    return paths.rebox(visit(paths.unbox(opt_state)), opt_state)


def refuse(inner_state: Any, kinds: Any, message: str) -> None:
    """Raises if a wrapper has been put around something that it would break."""
    if find(inner_state, kinds):
        raise ValueError(message)


def require_every_step(wrapper: str, inner_state: Any) -> None:
    """For a wrapper that counts steps and follows the weights: raises if any are hidden."""
    refuse(
        inner_state,
        states.SkipState,
        f"{wrapper} would act on skipped steps. Put skip_nonfinite or dynamic_loss_scale "
        "outside it.",
    )
    refuse(
        inner_state,
        states.DeferredState,
        f"{wrapper} needs every row up to date on every step, so it cannot hold "
        "deferred_momentum. Use sparse_momentum.",
    )


def _walk(node: Any, around: Any) -> Iterator[Found]:
    if isinstance(node, tuple):
        yield Found(node, around)
        for i, child in enumerate(node):
            yield from _walk(child, (*around, (node, i)))
    else:
        for child in jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, tuple)):
            if isinstance(child, tuple):
                yield from _walk(child, around)
