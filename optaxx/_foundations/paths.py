"""Dotted paths that read the same for dicts, Linen, NNX and Equinox."""

from typing import Any, TypeAlias

import jax
import optax

from optaxx._foundations.slices import is_sparse

Path: TypeAlias = tuple[str, ...]


def is_leaf(x: Any) -> bool:
    """Where flattening stops: `None` keeps its place, and a sparse leaf is one leaf."""
    return x is None or is_sparse(x)


def is_state(x: Any) -> bool:
    """Whether a node is some transformation's state, going by optax's way of naming them."""
    return isinstance(x, tuple) and type(x).__name__.endswith("State")


def has_state(tree: Any) -> bool:
    """Whether a tree holds states, rather than arrays alone."""
    return any(map(is_state, jax.tree.leaves(tree, is_leaf=is_state)))


def unbox(tree: Any) -> Any:
    """Strips Flax's boxes (`nnx.Variable`, `nn.Partitioned`) and their `.value`."""

    def contents(x: Any) -> Any:
        if not _is_box(x):
            return x
        return unbox(jax.tree.leaves(x, is_leaf=lambda child: child is not x)[0])

    return jax.tree.map(contents, tree, is_leaf=_is_box)


def rebox(unboxed: Any, original: Any) -> Any:
    """Undoes `unbox`."""
    return jax.tree.structure(original).unflatten(jax.tree.leaves(unboxed))


def flatten(tree: Any, *, hidden: bool = False) -> list[tuple[Path, Any]]:
    """Each leaf with its path; with `hidden`, also those that `optax.masked` took out."""

    def stop(x: Any) -> bool:
        return is_leaf(x) or (hidden and isinstance(x, optax.MaskedNode))

    pairs = jax.tree.leaves_with_path(unbox(tree), is_leaf=stop)
    return [(_words(keys), leaf) for keys, leaf in pairs]


def named(tree: Any) -> dict[str, Any]:
    """The leaves that are not `None`, by dotted path."""
    pairs = [(dotted(path), leaf) for path, leaf in flatten(tree) if leaf is not None]
    leaves = dict(pairs)
    if len(leaves) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name in leaves if names.count(name) > 1)
        raise ValueError(f"Two leaves have the path {twice!r}; rename one.")
    return leaves


def updated(tree: Any, new: dict[str, Any]) -> Any:
    """`tree`, boxes and all, with the leaves that `new` names replaced."""
    return rebox([new.get(name, leaf) for name, leaf in named(tree).items()], tree)


def equinox_layers(tree: Any, ending: str) -> set[Path]:
    """The paths of Equinox's layers of one kind, all of which call their array `weight`."""

    def is_layer(x: Any) -> bool:
        return _is_a(x, "equinox.nn.", ending)

    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_layer)
    return {_words(keys) for keys, x in pairs if is_layer(x)}


def nnx_extras(tree: Any) -> dict[str, Any]:
    """The NNX variables that are not parameters, such as RNG counts, unboxed and by path."""
    return {
        dotted(_words(keys)): unbox(x)
        for keys, x in jax.tree.leaves_with_path(tree, is_leaf=_is_box)
        if _is_a(x, "flax.", "Variable") and not _is_a(x, "flax.", "Param")
    }


def dotted(path: Path) -> str:
    """A path as users write it: `encoder.layers.0.kernel`."""
    return ".".join(path)


def preview(names: Any, limit: int = 8) -> str:
    """The first few names, for an error message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more


def _words(keys: Any) -> Path:
    """One of JAX's key paths, as plain strings."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_box(x: Any) -> bool:
    return _is_a(x, "flax.", ("Variable", "AxisMetadata"))


def _is_a(x: Any, package: str, endings: str | tuple[str, ...]) -> bool:
    # By name, since neither Flax nor Equinox is a dependency.
    return any(
        base.__module__.startswith(package) and base.__name__.endswith(endings)
        for base in type(x).__mro__
    )
