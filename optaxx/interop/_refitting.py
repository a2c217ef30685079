"""Fitting an "optaxx" export to a model or an optimizer that has changed since.

Each new state takes its counts from one saved state, its predecessor. Each weight takes its arrays
from their holder, which is whichever saved state has them, cut or padded to the new shape.

If one of a weight's arrays cannot be fitted, they all start as `init` gives them. Schedules go on
from the run's step whatever happens. An export that lacks a part of a state is refused.
"""

import functools

import jax
import numpy as np

from optaxx._precision.storage import formats, int8, weight_average
from optaxx._state import classes, search
from optaxx._state.traits import Holds, Traits
from optaxx._trees import paths
from optaxx._types import Tree
from optaxx.interop import _fitting, _moments, _names, _native, _owed
from optaxx.interop._arrays import exactly, tensor_shape, to_numpy, type_of, with_axes_of
from optaxx.interop._fitting import UnusableError, Value
from optaxx.interop._layouts import Arrays
from optaxx.interop._names import StateName, ValueNames
from optaxx.interop._report import Report
from optaxx.interop._saved import Export

_TIMES = ("since", "seen_whole", "seen_part")


def refit(saved: Arrays, opt_state: Tree, params: Tree, report: Report) -> Arrays:
    """Returns the arrays that `opt_state` needs: from `saved` where they fit, or else its own."""
    places = _native.places(opt_state)
    if any(isinstance(x.array, jax.ShapeDtypeStruct) for x in places.values()):
        raise TypeError("With strict=False, opt_state needs real arrays, as tx.init gives them.")
    wanted = _names.index(places)
    weights = {} if params is None else paths.named(params)
    export = Export(saved, wanted)
    step = _native.steps_taken(saved)

    states = []
    out: Arrays = {}
    for owner, names in wanted.items():
        state = _State(owner, names, places, export, step, report)
        out |= state.filled(weights)
        states.append(state)

    read = set().union(*(state.read for state in states))
    if export.is_of_another_model() or (out and not read and not _native.steps_taken(out)):
        raise ValueError(
            f"Nothing fits. saved has {paths.preview(saved)}, and opt_state has "
            f"{paths.preview(out)}. To start afresh, use opt_state as it is."
        )

    carried = set()
    for state in states:
        if isinstance(state.template, classes.DEFERRED):
            rate_state = state.template.rate_state
            rate_count = next(name for name, at in places.items() if at.state is rate_state)
            carried |= _owed.restamp(
                out, state.owner, rate_count, state.predecessor, state.holders, export
            )
    _owed.require_carried(export, carried, weights)
    _report_dropped(export, read, out, report)
    return out


class _State:
    """One state of the new optimizer, as it is filled."""

    def __init__(
        self,
        owner: StateName,
        names: dict[str, dict[str, ValueNames]],
        places: dict[str, _native.Place],
        export: Export,
        step: int,
        report: Report,
    ) -> None:
        self.owner = owner
        self.predecessor = export.predecessor(owner)
        self.holders: dict[str, StateName] = {}  # Of each weight that was loaded.
        self.read: set[str] = set()  # The saved names that were loaded, or reported as unusable.
        self._places = places
        self._export = export
        self._step = step
        self._report = report
        self._names = {path: dict(fields) for path, fields in names.items()}
        self._out: Arrays = {}

        any_weights_fields = next(iter(names.values()))
        any_value = next(iter(any_weights_fields.values()))
        self.template = places[_in_order(any_value)[0]].state  # As `init` gave it.
        self._traits = Traits() if self.template is None else search.traits_of(self.template)

        # A field with no path belongs to no weight, unless the parameters are one array.
        self._shared: dict[str, ValueNames] = {}
        for field, value_names in names.get("", {}).items():
            is_scalar = not any(np.ndim(places[name].array) for name in value_names.values())
            if is_scalar or search.holds(self.template, field) is Holds.SHARED:
                self._shared[field] = self._names[""].pop(field)

    def filled(self, weights: dict[str, jax.Array]) -> Arrays:
        for field in self._shared:
            self._fill_shared(field)
        for path in filter(self._names.get, self._names):
            self._fill_weight(path, weights.get(path))
        return self._out

    def _read_shared(self, old: StateName, field: str) -> np.ndarray:
        name = old.name(field)
        fresh = self._fresh(field, self._shared[field])
        (x,) = _fitting.read_for(
            name, self._parts(old, field, "", fresh), fresh, self._codec(field)
        )
        if x.shape != fresh[0].shape:
            raise UnusableError(f"{name} has another shape or type, {type_of(x)}")
        return x

    def _fill_shared(self, field: str) -> None:
        name = self._shared[field][""]
        (fresh,) = self._fresh(field, self._shared[field])
        self._out[name] = fresh
        is_needed = field in self._traits.together
        if not self.predecessor or not (is_needed or self._export.names(self.predecessor, field)):
            self._report.changed("started afresh", name)
            return
        try:
            saved = self._read_shared(self.predecessor, field)
            self._out[name] = self._report.fit(name, saved, fresh)
        except UnusableError as error:
            if is_needed:
                raise _fitting.damaged(str(error)) from None
            self._report.changed(f"started afresh, since {error}", name)

    def _fill_weight(self, path: str, weight: jax.Array | None) -> None:
        fields = self._names[path]
        values = {field: self._fresh(field, names) for field, names in fields.items()}
        holder = self.predecessor and self._export.holder(self.owner, self.predecessor, path)
        afresh = "started afresh"
        if holder:
            try:
                values = self._fitted(holder, path, values, weight)
                self.holders[path] = holder
            except UnusableError as error:
                afresh += f", since {error}"

        for field, names in fields.items():
            self._out |= zip(_in_order(names), values[field], strict=True)
            if path not in self.holders:
                self._report.changed(afresh, self.owner.name(field, path))

    def _fitted(
        self, holder: StateName, path: str, fresh: dict[str, Value], weight: jax.Array | None
    ) -> dict[str, Value]:
        """Returns one weight's arrays, by field, with as much of the saved ones as fits."""
        # All its names count as read, even if the first field turns out to be unusable.
        parts = {field: self._parts(holder, field, path, x) for field, x in fresh.items()}
        saved = {}
        for field, value in fresh.items():
            name = holder.name(field, path)
            saved[field] = _fitting.read_for(name, parts[field], value, self._codec(field))

        fresh = dict(fresh)
        for field, (array, *_) in saved.items():
            place = self._places[_in_order(self._names[path][field])[0]]
            if _native.is_widened_stock(place, array):
                fresh[field] = [fresh[field][0].astype(np.float32)]
        if isinstance(self.template, classes.AverageState):
            fresh["average"] = _new_average(saved["average"], fresh["average"], weight)
        if self.predecessor and not self._export.agree(
            holder, self.predecessor, self._traits.together
        ):
            saved = self._from_another_group(holder, path, saved)

        fitted = {}
        for field, value in saved.items():
            name = self.owner.name(field, path)
            fitted[field] = _fitting.fit(
                name, value, fresh[field], self._codec(field), self._report
            )
        return fitted

    def _from_another_group(
        self, holder: StateName, path: str, saved: dict[str, Value]
    ) -> dict[str, Value]:
        """Returns a weight's arrays, if its old group had other counts than its new one."""
        if isinstance(self.template, classes.AverageState):
            clocks = self._read_shared(holder, "clock"), self._out[self.owner.name("clock")]
            whole, part = weight_average.on_another_clock(
                saved["seen_whole"][0], saved["seen_part"][0], *clocks
            )
            return saved | {"seen_whole": [whole], "seen_part": [part]}
        if not self._traits.moments:
            raise UnusableError(
                f"{holder.scope}{holder.kind} was at another step than its new group"
            )
        if self.predecessor and not self._export.agree(holder, self.predecessor, ("count",)):
            for field in saved:
                self._report.changed("moved to another step count", self.owner.name(field, path))
        return saved

    def _fresh(self, field: str, names: ValueNames) -> Value:
        """Returns what a field starts from, at this point of the run."""
        traits = self._traits
        fresh = [to_numpy(_native.raw(self._places[name].array)) for name in _in_order(names)]

        if _moments.needs_a_typical_start(traits.moments, field, self._count()):
            typical = np.full(fresh[0].shape, self._typical_nu)
            return _fitting.in_format_of(fresh, typical, self._codec(field))
        if search.holds(self.template, field) is Holds.STAMPS:
            return [np.full_like(fresh[0], _owed.UNSTAMPED)]
        is_a_schedule = not traits.moments and "step" in traits.metrics()
        if is_a_schedule and field in traits.steps:
            return [np.full_like(fresh[0], self._step)]
        return fresh

    @functools.cached_property
    def _typical_nu(self) -> float:
        """The second moment from which a weight starts if it has none that was saved."""
        export = self._export
        codec = self._codec("nu")
        found = []
        for old in export.of_kind(self.owner):
            for path in export.index[old]:
                names = export.names(old, "nu", path)
                parts = {part: export.arrays[name] for part, name in names.items()}
                if parts:
                    value = _fitting.read(old.name("nu", path), parts, np.dtype("float32"), codec)
                    found.append(_fitting.decoded(value, codec))
        return _moments.typical(found)

    def _count(self) -> int:
        count = self._out.get(self.owner.name("count"))
        return 0 if count is None or count.ndim else int(count)

    def _parts(self, old: StateName, field: str, path: str, fresh: Value) -> Arrays:
        names = self._export.names(old, field, path)
        self.read |= {*names.values()}
        parts = {part: self._export.arrays[name] for part, name in names.items()}
        # `stacked=` and `per_layer` change whether a time or a count is kept once for each layer.
        is_a_count = not path and 0 in (np.ndim(parts.get("", 0)), fresh[0].ndim)
        if "" in parts and (field in _TIMES or is_a_count):
            parts[""] = with_axes_of(parts[""], fresh[0].shape)
        return parts

    def _codec(self, field: str) -> int8.Codec:
        return formats.codec_for(self.template, field)


def _in_order(names: ValueNames) -> list[str]:
    """Returns the names of a value, with codes before scales."""
    return [names[part] for part in sorted(names)]


def _new_average(saved: Value, fresh: Value, weight: jax.Array | None) -> Value:
    """New columns share their rows' clocks, so their average must start from their weights."""
    if not np.greater(fresh[0].shape, saved[0].shape)[1:].any():
        return fresh
    if (
        weight is None
        or isinstance(weight, jax.ShapeDtypeStruct)
        or tensor_shape(weight) != fresh[0].shape
    ):
        raise UnusableError("its new columns need the new weights, as params")
    return [to_numpy(weight).astype(fresh[0].dtype)]


def _report_dropped(export: Export, read: set[str], out: Arrays, report: Report) -> None:
    """Reports what was saved and never read, but for other groups' copies of a kept count."""
    for owner, by_path in export.index.items():
        for path, fields in by_path.items():
            for field, names in fields.items():
                name = owner.name(field, path)
                if read.isdisjoint(names.values()) and not _is_kept(name, owner, export, out):
                    report.changed("dropped", name)


def _is_kept(name: str, owner: StateName, export: Export, out: Arrays) -> bool:
    """Whether some group of the new optimizer has this count or setting with its saved value."""
    saved = export.arrays.get(name)
    ending = f"/{name.removeprefix(owner.scope)}"
    if saved is None or (saved.ndim and "/" in ending[1:]):  # The latter is a weight's array.
        return False
    copies = (x for key, x in out.items() if f"/{key}".endswith(ending))
    return any(np.array_equal(exactly(with_axes_of(saved, x.shape), x.dtype), x) for x in copies)
