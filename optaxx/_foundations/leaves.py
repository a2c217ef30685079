"""The trained leaves of a tree as a list, so that rules are written over lists."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations import masks, paths
from optaxx._foundations.dtypes import is_float, wide_dtype


class Leaves:
    """The floating-point leaves of `tree`, dense or sparse. Others pass through.

    If `params` are given, their structure and shapes are checked against the tree's.
    """

    def __init__(self, tree: Any, params: Any = None) -> None:
        self._tree, self._params = tree, params
        self._all, self._structure = jax.tree.flatten(tree, is_leaf=paths.is_leaf)
        self._places = [i for i, x in enumerate(self._all) if is_float(x)]
        self._weights = None if params is None else self.of(params)

    def __iter__(self) -> Iterator[Any]:
        return (self._all[i] for i in self._places)

    @cached_property
    def names(self) -> list[str]:
        """The dotted path of each leaf."""
        flat = paths.flatten(self._tree)
        return [paths.dotted(flat[i][0]) for i in self._places]

    def weights(self, needed_by: str) -> list[Any]:
        """The parameter of each leaf."""
        if self._weights is None:
            raise ValueError(
                f"{needed_by} needs the parameters: call update(grads, state, params)."
            )
        return self._weights

    def selected(self, mask: masks.Mask, name: str = "mask") -> list[bool]:
        """Whether `mask` selects each leaf."""
        tree = self._tree if self._params is None else self._params
        return self.aligned(masks.as_tree(masks.select(name, mask, tree), tree))

    def aligned(self, other: Any) -> list[Any]:
        """Whatever a tree like this one has at these leaves."""
        flat = self._up_to(other)
        return [flat[i] for i in self._places]

    def of(self, other: Any) -> list[Any]:
        """The matching leaves of a parameter-shaped tree, with their shapes checked."""
        found = self.aligned(other)
        for i, (x, y) in enumerate(zip(self, found, strict=True)):
            if not is_float(y):
                raise ValueError(
                    f"{self.names[i]!r} has a gradient, but is no floating-point "
                    "parameter of those that the optimizer was given."
                )
            if np.shape(x) != np.shape(y):
                raise ValueError(
                    f"The gradient of {self.names[i]!r} has shape {np.shape(x)}, but "
                    f"the parameter has shape {np.shape(y)}."
                )
        return found

    def replace(self, new: Iterable[Any], into: Any = None) -> Any:
        """The tree (or `into`, a tree like it) with these leaves replaced."""
        flat = list(self._all) if into is None else self._up_to(into)
        for i, x in zip(self._places, new, strict=True):
            flat[i] = x
        return self._structure.unflatten(flat)

    def _up_to(self, other: Any) -> list[Any]:
        try:
            return self._structure.flatten_up_to(other)
        except ValueError as error:
            ours, theirs = paths.named(self._tree), paths.named(other)
            odd = sorted(ours.keys() ^ theirs.keys())
            detail = f"only one has {paths.preview(odd)}." if odd else error
            raise ValueError(
                f"The gradients and the parameters are different trees: {detail}"
            ) from None


def per_weight(fn: Callable[[Any], Any], params: Any) -> Any:
    """A tree of state: `fn` of each trained leaf, and `None` for the others."""
    return jax.tree.map(lambda p: fn(p) if is_float(p) else None, params)


def zeros(params: Any, dtype: Any = None) -> Any:
    """Zero state, sharded like the weights, and float32 or wider by default."""
    return per_weight(lambda p: jnp.zeros_like(p, dtype or wide_dtype(p)), params)


def by_path(entries: dict[str, jax.Array]) -> Any:
    """State that belongs to leaves without having their shape.

    With no entries it is an array. `optax.tree.map_params`, which looks at the state of
    an empty tree, then takes the whole dict for one non-parameter.
    """
    return entries or jnp.zeros((), jnp.int32)


def addable(updates: Any) -> Any:
    """Replaces float0 leaves by `False`, the zero that promotes no integer type."""

    def zero(x: Any) -> Any:
        is_float0 = hasattr(x, "dtype") and x.dtype == jax.dtypes.float0
        return jnp.zeros(x.shape, bool) if is_float0 else x

    return jax.tree.map(zero, updates)
