"""The boxes in which Flax keeps arrays: `nnx.Variable`, in all its kinds, and `nn.Partitioned`."""

import functools
from typing import Protocol, TypeGuard, cast

import jax
import jax.core

from optaxx._dtypes import shape_of
from optaxx._types import T, Tree

_AXIS_NAMES = "names", "out_sharding", "optimizer_sharding"


class _Variable(Protocol):
    def copy(self, *, hijax: bool, ref: bool) -> Tree: ...
    def get_metadata(self) -> dict[str, object]: ...
    def replace(self, **changes: object) -> Tree: ...


def read_mutable(tree: T) -> T:
    """Returns `tree` with the current value of each `jax.Ref`, and with ordinary NNX variables."""

    def is_mutable_variable(x: object) -> bool:
        return is_a(x, "flax.", "Variable") and any(map(is_mutable, jax.tree.leaves(x)))

    def is_variable(x: object) -> TypeGuard[_Variable]:
        return is_mutable(x) or is_mutable_variable(x)

    def read(x: object) -> Tree:
        if isinstance(x, jax.Ref):
            return x[...]
        return x.copy(hijax=False, ref=False) if is_variable(x) else x

    if not any(map(is_mutable, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(read, tree, is_leaf=is_mutable_variable)


def unbox(tree: T) -> T:
    """Replaces each box by its contents."""

    def contents(x: object) -> Tree:
        if not is_box(x):
            return x
        return unbox(jax.tree.leaves(x, is_leaf=lambda child: child is not x)[0])

    return jax.tree.map(contents, read_mutable(tree), is_leaf=is_box)


def rebox(unboxed: Tree, original: T) -> T:
    """Undoes `unbox`, given its result or the leaves of it. Mutable boxes come back plain."""
    return jax.tree.structure(read_mutable(original)).unflatten(jax.tree.leaves(unboxed))


def with_fewer_axes(tree: T) -> T:
    """Trims the axis names of state that has only the first axes of its weights.

    A box names the mesh axis of each of its weight's dimensions, and `tree.map` copies those names.
    """

    def fitted(box: Tree) -> Tree:
        if not is_box(box):
            return box
        ndim = len(shape_of(unbox(box)))
        if is_a(box, "flax.", "Variable"):
            old = cast(_Variable, box).get_metadata()
        else:
            old = {"names": getattr(box, "names", None)}
        new = {k: _first_axes(old[k], ndim) for k in _AXIS_NAMES if old.get(k) is not None}
        return cast(_Variable, box).replace(**new) if new else box

    return jax.tree.map(fitted, tree, is_leaf=is_box)


def _first_axes(names: object, ndim: int) -> object:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=jax.P(*tuple(names.spec)[:ndim]))
    if isinstance(names, jax.P):
        return jax.P(*tuple(names)[:ndim])
    return names[:ndim] if isinstance(names, tuple | list) else names


def is_mutable(leaf: object) -> bool:
    """Whether a leaf is a `jax.Ref` or a hijax variable, traced or not."""
    kind = type(leaf.aval if isinstance(leaf, jax.core.Tracer) else leaf)
    return isinstance(leaf, jax.Ref) or kind.__name__ in ("HijaxVariable", "AbstractVariable")


def is_box(x: object) -> bool:
    return is_a(x, "flax.", ("Variable", "AxisMetadata"))


def is_statistic(x: object) -> bool:
    """Whether it is a kind of NNX variable that no optimizer trains."""
    return is_a(x, "flax.", ("BatchStat", "Cache", "Intermediate"))


def is_a(x: object, package: str, endings: str | tuple[str, ...]) -> bool:
    """Like `isinstance`, but goes by name, since neither Flax nor Equinox is a dependency."""
    return _descends(type(x), package, endings)


def has_a(tree: Tree, package: str, ending: str) -> bool:
    """Whether some node of a tree `is_a` such thing."""

    def is_one(node: Tree) -> bool:
        return is_a(node, package, ending)

    return any(map(is_one, jax.tree.leaves(tree, is_leaf=is_one)))


def is_of_an_nnx_optimizer(state: Tree) -> bool:
    """`nnx.Optimizer` keeps its state in boxes of its own, and updates with no boxes at all."""
    return has_a(state, "flax.", "OptState")


@functools.lru_cache(maxsize=1024)
def _descends(kind: type, package: str, endings: str | tuple[str, ...]) -> bool:
    return any(
        base.__module__.startswith(package) and base.__name__.endswith(endings)
        for base in kind.__mro__
    )
