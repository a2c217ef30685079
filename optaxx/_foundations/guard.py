"""What an overflow check tells the transformations inside it.

Selecting between the old and the new state after the fact makes XLA keep both. So the
check hands its verdict down as a keyword, and a rule selects inside its own update by
`hold`. The check then selects whatever was not held, which makes the keyword an
optimisation only: a stock rule ignores it and a wrapper may drop it.

Arrays are recognised by identity, while tracing. One that has since been changed, or has
crossed a `jit` or a `cond`, is not recognised and takes the slow way.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optaxx._foundations import norms, rows

KEYWORD = "optaxx_guard"


@jax.tree_util.register_pytree_node_class
class Guard:
    """The verdict on one step. `skip` is `None` where there is no check."""

    def __init__(self, skip: jax.Array | None) -> None:
        self.skip = skip
        self._held: Any = weakref.WeakValueDictionary()
        self._stores: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        self._squares: dict[int, tuple[Any, jax.Array]] = {}

    @classmethod
    def of(cls, extra_args: Mapping[str, Any]) -> "Guard":
        """The guard among the keywords of an `update`."""
        return extra_args.get(KEYWORD) or cls(None)

    def unless_skipped(self, new: Any, old: Any) -> Any:
        """`new`, or `old` if the step is skipped."""
        return new if self.skip is None else jnp.where(self.skip, old, new)

    def hold(self, old: Any, new: Any) -> Any:
        """The next value of a state leaf, in its own dtype."""
        if id(old) in self._stores:
            return self._stores[id(old)][1](new)
        if self.skip is None or new is old or self._held.get((id(old), id(new))) is new:
            return new
        new = jnp.where(self.skip, old, new).astype(jnp.result_type(old))
        return self.vouch(old, new)

    def hold_rows(self, old: Any, ids: jax.Array, values: Any, axis: int) -> jax.Array:
        """Like `hold`, for some rows. A select over the whole table would copy it."""
        ids = self.unless_skipped(ids, old.shape[axis])
        return self.vouch(old, rows.put(old, ids, values, axis))

    def redirect(self, old: Any, store: Callable[[Any], Any]) -> None:
        """Makes `hold(old, new)` return `store(new)`, which must honour a skip."""
        self._stores[id(old)] = old, store

    def vouch(self, old: Any, new: jax.Array) -> jax.Array:
        """Notes that `new` equals `old` if the step is skipped."""
        self._held[id(old), id(new)] = new
        return new

    def remember(self, leaves: Iterable[Any], squares: Iterable[jax.Array]) -> None:
        """Keeps squared norms, to save a clip its own pass over the gradients."""
        for x, square in zip(leaves, squares, strict=True):
            self._squares[id(x)] = x, square

    def sums_of_squares(self, leaves: list[Any]) -> list[jax.Array]:
        """Like `norms.sums_of_squares`."""
        known = self._squares
        fresh = iter(norms.sums_of_squares(x for x in leaves if id(x) not in known))
        return [known[id(x)][1] if id(x) in known else next(fresh) for x in leaves]

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.skip,), None

    @classmethod
    def tree_unflatten(cls, static: None, children: Any) -> "Guard":
        return cls(*children)
