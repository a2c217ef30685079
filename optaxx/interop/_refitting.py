"""Fitting an "optaxx" export to a model or an optimizer that has changed since.

Each array that the new state needs is looked for in the export under its own name, and then under
that name in another group. What is found is cut or padded to the new shape. What is not found
starts as `init` gives it, except that step counts go on from the run's step.
"""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._rules import new_weights
from optaxx._state import search
from optaxx._state.classes import Quantized
from optaxx._state.traits import Traits
from optaxx._storage import formats
from optaxx._types import Tree
from optaxx.interop import _moments, _native
from optaxx.interop._arrays import to_numpy
from optaxx.interop._conventions import MOMENTS
from optaxx.interop._layouts import Arrays
from optaxx.interop._report import Report

_Value: TypeAlias = list[np.ndarray]  # One array, or the codes and the scales of int8 state.


class _Key(NamedTuple):
    """A name, without the `codes` or `scales` that int8 state adds to the path."""

    scope: str
    kind: str
    field: str
    path: str

    def __str__(self) -> str:
        return f"{self.scope}{self.kind}.{self.field}/{self.path}".rstrip("/.")


def refit(saved: Arrays, opt_state: Tree, report: Report) -> Arrays:
    """The arrays that `opt_state` needs: from `saved` where they fit, and otherwise its own."""
    places = _native.places(opt_state)
    if any(isinstance(x.array, jax.ShapeDtypeStruct) for x in places.values()):
        raise TypeError("With strict=False, opt_state needs real arrays, as tx.init gives them.")
    old = {key: [saved[name] for name in names] for key, names in _grouped(saved).items()}
    wanted = _grouped(places)
    sources = _sources(wanted, old)
    for key in _unused(old, sources):
        report.changed("dropped", str(key))
    step = _native.steps_taken(saved)

    def step_of(key: _Key) -> int:
        """The count of the state that this key is in."""
        count = sources.get(key._replace(field="count", path=""))
        return 0 if count is None else int(old[count][0])

    out, second_moments = {}, collections.defaultdict(dict)
    for key, names in wanted.items():
        place, source = places[names[0]], old[sources[key]] if key in sources else None
        fresh = [to_numpy(_native.raw(places[name].array)) for name in names]
        traits = Traits() if place.state is None else search.traits_of(place.state)
        if _moments.is_marked(traits.moments, key.field, step_of(key)):
            fresh[-1] = np.full_like(fresh[-1], new_weights.MARK)
        if key.field in traits.steps and (traits.moments or "step" in traits.metrics()):
            # A new schedule goes on from the run's step, and a new row is up to date at it.
            keeps_moments = traits.moments and key.field == "count"
            fresh = [np.full_like(fresh[0], 0 if keeps_moments else step)]
        if source and _native.is_widened_stock(place, source[0]):
            fresh = [fresh[0].astype(np.float32)]
        out |= zip(names, _fit(str(key), source, fresh, report), strict=True)
        if key.field == "nu":
            second_moments[id(place.state)][names[0]] = place
    for group in second_moments.values():
        state = next(iter(group.values())).state
        out |= _moments.unmarked_if_stock(state, "nu", {name: out[name] for name in group}, report)
    return out


def _grouped(names: Iterable[str]) -> dict[_Key, list[str]]:
    keys = {}
    for name in names:
        parts = re.fullmatch(r"((?:[^/]*/)*?)([A-Z]\w*(?:#\d+)?)\.(\w+)(?:/(.*))?", name)
        keys[name] = _Key(*parts.groups("")) if parts else _Key("", name, "", "")
    firsts = collections.defaultdict(set)
    for key in keys.values():
        firsts[key[:3]].add(key.path.partition(".")[0])
    grouped = collections.defaultdict(list)
    for name, key in keys.items():
        if key.field in MOMENTS and firsts[key[:3]] <= {*Quantized._fields}:
            key = key._replace(path=key.path.partition(".")[2])
        grouped[key].append(name)
    return {key: sorted(names) for key, names in grouped.items()}


def _sources(wanted: Iterable[_Key], old: dict[_Key, _Value]) -> dict[_Key, _Key]:
    """For each key, the same one, or that of another group if the groups have changed."""
    elsewhere = collections.defaultdict(list)
    for key in old:
        elsewhere[key[1:]].append(key)
    sources = {}
    for key in wanted:
        others = [key] if key in old else elsewhere[key[1:]]
        if others and all(np.array_equal(old[x][0], old[others[0]][0]) for x in others[1:]):
            sources[key] = others[0]
    return sources


def _unused(old: dict[_Key, _Value], sources: dict[_Key, _Key]) -> list[_Key]:
    """Less the copies that other groups had of what is used."""
    used = {key[1:] for key in sources.values()}
    return [key for key in old if key[1:] not in used]


def _fit(name: str, saved: _Value | None, fresh: _Value, report: Report) -> _Value:
    if saved is None:
        report.fit(name, None, fresh[0])
        return fresh
    if len(saved) == len(fresh) == 1:
        return [report.fit(name, saved[0], fresh[0])]
    if [x.shape[1:] for x in saved] == [x.shape[1:] for x in fresh]:  # The same rows of int8.
        return [report.fit(name, saved[0], fresh[0]), Report().fit(name, saved[1], fresh[1])]
    if len(saved) != len(fresh):
        kinds = ["int8" if len(x) == 2 else x[0].dtype for x in (saved, fresh)]
        report.changed(f"cast from {kinds[0]} to {kinds[1]}", name)
    values = report.fit(name, _floats(saved), _floats(fresh))
    if len(fresh) == 1:
        return [values.astype(fresh[0].dtype)]
    return list(map(to_numpy, _moments.quantized(values, fresh[0].dtype, jnp.asarray(fresh[1]))))


def _floats(value: _Value) -> np.ndarray:
    arrays = list(map(jnp.asarray, value))
    return np.asarray(
        formats.decode(Quantized(*arrays) if len(arrays) == 2 else arrays[0]), "float32"
    )
