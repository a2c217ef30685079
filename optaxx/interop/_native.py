"""The "optaxx" format: every array of a state, under a name that ignores a chain's tuples.

A name is `[group/]Kind[#n].field[/path]`: the label of each enclosing parameter group, the
state's class less "State", which one of that class it is if not the first, its field, and
the parameter's path.
"""

import collections
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._foundations import boxes, nesting, paths
from optaxx._foundations.dtypes import is_half
from optaxx._foundations.states import LazyState
from optaxx._foundations.types import T, Tree
from optaxx.interop._arrays import placed_like, require_fit, to_numpy

VERSION_KEY, VERSION = "optaxx_format_version", 1


def export(opt_state: Tree) -> dict[str, np.ndarray]:
    arrays = {name: to_numpy(_raw(x)) for name, x in _named(opt_state).items()}
    return {VERSION_KEY: np.array(VERSION, np.int32), **arrays}


def restore(saved: Mapping[str, object], opt_state: T) -> T:
    if VERSION_KEY not in saved:
        raise ValueError(f'saved has no {VERSION_KEY!r}, so it is no "optaxx" export.')
    if (version := to_numpy(saved[VERSION_KEY]).tolist()) != VERSION:
        raise ValueError(
            f"saved has format version {version}, but this optaxx knows only up to "
            f"{VERSION}. If a later release wrote it, upgrade optaxx."
        )
    arrays = {name: to_numpy(x) for name, x in saved.items() if name != VERSION_KEY}
    template = _named(opt_state)
    types = {name: jax.eval_shape(_raw, x) for name, x in template.items()}
    # Under `lazy`, stock optax's state once had the weights' half precision. It widens exactly.
    in_lazy = nesting.within(boxes.unbox(opt_state), lambda node: isinstance(node, LazyState))
    for (name, want), lazy in zip(types.items(), in_lazy, strict=True):
        if lazy and is_half(arrays.get(name)) and want.dtype == np.float32:
            arrays[name] = arrays[name].astype(np.float32)
    require_fit(
        (name for name in template if name not in arrays),
        (name for name in arrays if name not in template),
        (
            f"{name} is {x.dtype}{list(x.shape)}, not {want.dtype}{list(want.shape)}"
            for name, x in arrays.items()
            if (want := types.get(name, x)).shape != x.shape or want.dtype != x.dtype
        ),
    )
    leaves = [
        jax.random.wrap_key_data(
            jnp.asarray(arrays[name]), impl=jax.random.key_impl(jnp.zeros((), x.dtype))
        )
        if _is_key(x)
        else placed_like(arrays[name], x)
        for name, x in template.items()
    ]
    return boxes.rebox(leaves, opt_state)


def _named(opt_state: Tree) -> dict[str, jax.Array]:
    """Every leaf, in the order of `jax.tree.leaves`."""
    seen: collections.Counter[str] = collections.Counter()

    def label(kind: str) -> str:
        seen[kind] += 1
        return kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"

    def leaves(prefix: str, tree: Tree) -> Iterator[tuple[str, jax.Array]]:
        for path, x in paths.named(tree).items():
            yield f"{prefix}/{path}" if path else prefix, x

    def visit(node: Tree, scope: str) -> Iterator[tuple[str, jax.Array]]:
        if paths.is_state(node):
            name = label(scope + type(node).__name__.removesuffix("State"))
            for field, child in paths.fields_of(node).items():
                yield from (
                    visit(child, scope)
                    if paths.has_state(child)
                    else leaves(f"{name}.{field}", child)
                )
        elif paths.has_state(node):
            for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
                yield from visit(
                    child, f"{scope}{key.key}/" if isinstance(node, Mapping) else scope
                )
        elif jax.tree.leaves(node):  # A custom link that keeps bare arrays.
            yield from leaves(label(f"{scope}Arrays"), node)

    return dict(visit(boxes.unbox(opt_state), ""))


def _is_key(x: jax.Array) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _raw(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if _is_key(x) else jnp.asarray(x)
