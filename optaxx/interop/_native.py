"""The "optaxx" format: every array of a state, under a name that ignores a chain's tuples.

A name is `[group/]Kind[#n].field[/path]`: the label of each enclosing parameter group, the
state's class less "State", which one of that class it is if not the first, its field, and
the parameter's path.
"""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._dtypes import is_half
from optaxx._state import base
from optaxx._trees import flax_boxes, paths
from optaxx._types import T, Tree
from optaxx.interop import _names
from optaxx.interop._arrays import (
    exactly,
    named_array,
    placed_like,
    require_fit,
    to_numpy,
    type_of,
    whole_number,
)
from optaxx.interop._report import can_resize

VERSION_KEY = "optaxx_format_version"
VERSION = 2
_SCHEDULES = (
    "LearningRate.count",
    "ScaleBySchedule.count",
    "Accumulate.count",
    "MultiSteps.gradient_step",
)


class Place(NamedTuple):
    """Where an array is in a state."""

    state: Tree  # `None` in a custom transformation that keeps bare arrays.
    field: str
    array: jax.Array


def export(opt_state: Tree) -> dict[str, np.ndarray]:
    arrays = {name: to_numpy(raw(x)) for name, x in arrays_of(opt_state).items()}
    return {VERSION_KEY: np.array(VERSION, np.int32), **arrays}


def read(saved: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Returns the arrays of an export, if its version is known."""
    if VERSION_KEY not in saved:
        raise ValueError(f'saved has no {VERSION_KEY!r}, so it is not an "optaxx" export.')
    version = named_array(VERSION_KEY, saved[VERSION_KEY])
    if whole_number(version) not in range(1, VERSION + 1):
        raise ValueError(
            f"saved has format version {version.tolist()}, but this optaxx knows only up to "
            f"{VERSION}. If a later release wrote it, upgrade optaxx."
        )
    return {str(name): named_array(name, x) for name, x in saved.items() if name != VERSION_KEY}


def restore(arrays: dict[str, np.ndarray], opt_state: T) -> T:
    """Returns `opt_state` with these arrays, which must be exactly the ones that it has."""
    templates = {}
    fitted = dict(arrays)
    misshapen = []
    for name, place in places(opt_state).items():
        templates[name] = place.array
        if name not in arrays:
            continue
        due = jax.eval_shape(raw, place.array)
        array = exactly(arrays[name], due.dtype, due.shape)
        if is_widened_stock(place, array):
            templates[name] = jnp.zeros_like(place.array, np.float32)
            due = due.update(dtype=np.float32)
        if array.shape != due.shape or array.dtype != due.dtype:
            misshapen.append(f"{name} is {type_of(array)}, not {type_of(due)}")
        fitted[name] = array

    missing = [name for name in templates if name not in arrays]
    surplus = [name for name in arrays if name not in templates]
    if missing or surplus or misshapen:
        old, new = _names.shapes(arrays), _names.shapes(templates)
        some_fit = any(can_resize(old[key], new[key]) for key in old.keys() & new.keys())
        hint = "If the model or the optimizer has changed, pass strict=False." if some_fit else ""
        require_fit(missing, surplus, misshapen, hint)
    leaves = [_as_leaf(fitted[name], template) for name, template in templates.items()]
    return flax_boxes.rebox(leaves, opt_state)


def _as_leaf(array: np.ndarray, template: jax.Array) -> jax.Array:
    if _is_key(template):
        kind = jax.random.key_impl(jnp.zeros((), template.dtype))
        return jax.random.wrap_key_data(jnp.asarray(array), impl=kind)
    return placed_like(array, template)


def arrays_of(opt_state: Tree) -> dict[str, jax.Array]:
    """Returns every leaf, by its name in an export."""
    return {name: place.array for name, place in places(opt_state).items()}


def steps_taken(arrays: Mapping[str, jax.Array | np.ndarray]) -> int:
    """Returns the step that the schedules have reached, in a state or in its export.

    A rule's own count may be behind that, if the rule was added later.
    """
    other_counts = []
    for name, array in arrays.items():
        field = name.rpartition("/")[2]
        if field not in _SCHEDULES and not re.fullmatch(r"[A-Z][\w#]*\.count", field):
            continue
        count = whole_number(array)
        if count is None:
            continue
        if field in _SCHEDULES:
            return count
        other_counts.append(count)
    return max(other_counts, default=0)


def is_widened_stock(place: Place, saved: np.ndarray) -> bool:
    """Whether stock state started in half precision, and our float32 updates then widened it."""
    return not base.is_ours(place.state) and is_half(place.array) and saved.dtype == np.float32


def places(opt_state: Tree) -> dict[str, Place]:
    """Returns every leaf, in the order of `jax.tree.leaves`."""
    seen: collections.Counter[str] = collections.Counter()

    def label(kind: str) -> str:
        seen[kind] += 1
        return kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"

    def leaves(prefix: str, tree: Tree, state: Tree, field: str) -> Iterator[tuple[str, Place]]:
        for path, x in paths.named(tree).items():
            yield f"{prefix}/{path}" if path else prefix, Place(state, field, x)

    def visit(node: Tree, scope: str) -> Iterator[tuple[str, Place]]:
        if paths.is_state(node):
            name = label(scope + type(node).__name__.removesuffix("State"))
            for field, child in paths.fields_of(node).items():
                if paths.has_state(child):
                    yield from visit(child, scope)
                else:
                    yield from leaves(f"{name}.{field}", child, node, field)
        elif paths.has_state(node):
            for (word,), child in paths.children(node):
                is_a_group = isinstance(node, Mapping)
                yield from visit(child, f"{scope}{word}/" if is_a_group else scope)
        elif jax.tree.leaves(node):  # A custom transformation that keeps bare arrays.
            yield from leaves(label(f"{scope}Arrays"), node, None, "")

    return dict(visit(flax_boxes.unbox(opt_state), ""))


def _is_key(x: jax.Array) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def raw(x: jax.Array) -> jax.Array:
    """Returns an array, or the bits of a PRNG key."""
    return jax.random.key_data(x) if _is_key(x) else jnp.asarray(x)
