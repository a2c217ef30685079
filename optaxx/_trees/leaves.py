"""The trained leaves of a tree as a list, so that rules are written over lists."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Generic, cast

import jax
import jax.numpy as jnp

from optaxx._dtypes import is_float, is_integer, shape_of, wide_dtype
from optaxx._tables.indexed_slices import Leaf, is_sparse
from optaxx._trees import flax_boxes, masks, paths
from optaxx._types import ByPath, Shape, Structure, T, Tree

IF_CHANGED = "If the model has changed, import_state with strict=False fits the state to it."


class Leaves(Generic[T]):
    """The floating-point leaves of `tree`, dense or sparse. Others pass through.

    If `params` are given, their structure and shapes are checked against the tree's, and an
    integer gradient of a floating-point parameter is made a float.
    """

    def __init__(self, tree: T, params: Tree = None) -> None:
        self._tree = tree
        self.params = params
        self._all, self._structure = jax.tree.flatten(tree, is_leaf=paths.is_leaf)
        if any(map(flax_boxes.is_mutable, self._all + jax.tree.leaves(params))):
            raise TypeError(
                "An update needs plain arrays, but got a jax.Ref or a hijax variable. Use "
                "nnx.Optimizer, or read the values with nnx.as_pure."
            )
        if params is not None and any(map(is_integer, self._all)):
            for place, weight in enumerate(self._up_to(params, "parameter")):
                if is_integer(self._all[place]) and is_float(weight):
                    self._all[place] = jnp.asarray(self._all[place], wide_dtype(weight))
        self._places = [place for place, x in enumerate(self._all) if is_float(x)]
        self._weights = None if params is None else self.of(params, "parameter")

    def __iter__(self) -> Iterator[Leaf]:
        return (self._all[i] for i in self._places)

    def arrays(self) -> list[jax.Array]:
        """Returns the leaves of a tree that is known to be dense, such as the parameters."""
        return [self._all[i] for i in self._places]

    @cached_property
    def names(self) -> list[str]:
        """The dotted path of each leaf."""
        flat = paths.flatten(self._tree)
        return [paths.dotted(flat[i][0]) for i in self._places]

    @cached_property
    def are_gradients(self) -> list[bool]:
        """False for Flax's float8 statistics, whose "gradient" is their next value."""
        return ["_overwrite_with_gradient" not in name.split(".") for name in self.names]

    def only_gradients(self, new: Iterable[Leaf]) -> list[Leaf]:
        """Returns `new`, but with the old leaf wherever that is not a gradient."""
        rows = zip(self.are_gradients, new, self, strict=True)
        return [x if is_gradient else old for is_gradient, x, old in rows]

    def weights(self, needed_by: str) -> list[jax.Array]:
        """Returns the parameter of each leaf."""
        if self._weights is None:
            raise ValueError(
                f"{needed_by} needs the parameters: call update(grads, state, params)."
            )
        return self._weights

    def selected(self, mask: masks.Mask, name: str = "mask") -> list[bool]:
        """Whether `mask` selects each leaf."""
        tree = self._tree if self.params is None else self.params
        flags = masks.as_tree(masks.select(name, mask, tree), tree)
        return [bool(flag) for flag in self.matching(flags)]

    def matching(self, other: Tree) -> list[jax.Array]:
        """Returns what a tree like this one has at these leaves, whatever the shapes."""
        flat = self._up_to(other)
        return [flat[i] for i in self._places]

    def optional(self, other: Tree) -> list[jax.Array | None]:
        """Like `of`, for state that only some weights have."""
        found = self.matching(other)
        for i, (x, y) in enumerate(zip(self, found, strict=True)):
            if hasattr(y, "shape") and shape_of(x) != y.shape:
                raise misfit(self.names[i], shape_of(x), y.shape)
        return [*found]

    def of(
        self, other: Tree, what: str = "state", *, row_depths: Sequence[int] | None = None
    ) -> list[jax.Array]:
        """Returns the matching leaves of a parameter-shaped tree, with their shapes checked.

        `what` names it in errors. With `row_depths`, that tree has one number for each row, and
        that many of each leaf's leading axes count its rows.
        """
        flat = self._up_to(other, what)
        for i, (x, y) in enumerate(zip(self._all, flat, strict=True)):
            if is_integer(x) and is_float(y):
                raise TypeError(
                    f"The gradient of {paths.dotted(paths.flatten(self._tree)[i][0])!r} holds "
                    "integers. Make it a float, or pass the parameters to update."
                )
        found = [flat[i] for i in self._places]
        for i, (x, y) in enumerate(zip(self, found, strict=True)):
            if not is_float(y):
                raise ValueError(
                    f"{self.names[i]!r} has a gradient, but is not a floating-point "
                    "parameter that the optimizer was given."
                )
            if row_depths and shape_of(y) != shape_of(x)[: row_depths[i]]:
                raise ValueError(
                    f"The gradient of {self.names[i]!r} has shape {shape_of(x)}, but its state "
                    f"has shape {shape_of(y)}, not one number for each row. It may have been made "
                    f"with another row_wise= or stacked=. {IF_CHANGED}"
                )
            if not row_depths and shape_of(x) != shape_of(y):
                raise misfit(self.names[i], shape_of(x), shape_of(y), what)
        return found

    def replace(self, new: Iterable[object], into: Tree = None) -> T:
        """Returns the tree (or `into`, a tree like it) with these leaves replaced."""
        flat: list[object] = list(self._all if into is None else self._up_to(into))
        for i, x in zip(self._places, new, strict=True):
            flat[i] = x
        structure = self._structure if into is None else self._structure_of(into)
        return cast(T, structure.unflatten(flat))

    def _structure_of(self, other: Tree) -> Structure:
        """Returns our structure, or that of a tree whose boxes only name fewer axes than ours."""
        theirs = paths.structure(other)
        if theirs == self._structure or theirs.num_nodes != self._structure.num_nodes:
            return self._structure
        ours_unboxed = paths.structure(flax_boxes.unbox(self._tree))
        theirs_unboxed = paths.structure(flax_boxes.unbox(other))
        return theirs if ours_unboxed == theirs_unboxed else self._structure

    def _up_to(self, other: Tree, what: str = "state") -> list[jax.Array]:
        try:
            return self._structure_of(other).flatten_up_to(other)
        except ValueError as error:
            ours = paths.named(self._tree)
            theirs = paths.named(other)
            odd = sorted(ours.keys() ^ theirs.keys())
            detail = f"only one has {paths.preview(odd)}." if odd else error
            other = "the state" if what == "state" else f"the {what}s"
            raise ValueError(f"The gradients and {other} are different trees: {detail}") from None


def misfit(path: str, gradient: Shape, other: Shape, what: str = "state") -> ValueError:
    """Returns the error for a gradient whose parameter, update or state has another shape."""
    message = f"The gradient of {path!r} has shape {gradient}, but the {what} has shape {other}."
    if what == "state":
        message += f" {IF_CHANGED}"
    return ValueError(message)


def require_state_shape(name: str, shape: Shape, due: Shape, of: str) -> None:
    """Raises unless an array of state has the shape that `init` gives it for the `of` at hand."""
    if shape != due:
        raise ValueError(
            f"The state {name!r} has shape {shape}, but for these {of} it should have "
            f"shape {due}. {IF_CHANGED}"
        )


def per_weight(fn: Callable[[jax.Array], Tree], params: Tree) -> Tree:
    """Returns a tree of state: `fn` of each trained leaf, and `None` for the others."""
    return jax.tree.map(lambda p: fn(p) if is_float(p) else None, params)


def zeros(params: Tree) -> Tree:
    """Returns zero state, sharded like the weights, in float32 or wider."""
    return per_weight(lambda p: jnp.zeros_like(p, wide_dtype(p)), params)


def by_path(entries: dict[str, jax.Array]) -> ByPath:
    """Returns state that belongs to leaves without having their shape.

    With no entries it is an array. `optax.tree.map_params`, which looks at the state of
    an empty tree, then takes the whole dict for one non-parameter.
    """
    return entries or jnp.zeros((), jnp.int32)


def is_placeholder(params: Tree) -> bool:
    """Whether this is the empty tree with which `optax.tree.map_params` calls `init`."""
    return flax_boxes.is_a(params, "optax.", "Placeholder")


def as_dict(state: ByPath) -> dict[str, jax.Array]:
    """Undoes `by_path`, giving a new dict."""
    return dict(state) if isinstance(state, dict) else {}


def addable(updates: Tree) -> Tree:
    """Replaces float0 leaves by `False`, the zero that promotes no integer type."""

    def zero(x: object) -> object:
        is_float0 = getattr(x, "dtype", None) == jax.dtypes.float0
        return jnp.zeros(shape_of(x), bool) if is_float0 else x

    return jax.tree.map(zero, updates, is_leaf=is_sparse)
