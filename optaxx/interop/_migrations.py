"""What earlier releases saved in another form, and its conversion to today's.

`import_state` passes every "optaxx" export through here first.
"""

import jax.numpy as jnp
import numpy as np

from optaxx._dtypes import is_half, shape_of
from optaxx._precision.storage import formats
from optaxx._state import base
from optaxx.interop import _moments, _names
from optaxx.interop._arrays import with_axes_of
from optaxx.interop._layouts import Arrays
from optaxx.interop._native import Place

_HAD_MARKS = "Adam", "RAdam", "DeferredAdam"
_LOOKAHEAD_NAMES = {"period": "sync_period", "alpha": "slow_step_size"}


def migrated(saved: Arrays, wanted: dict[str, Place]) -> Arrays:
    """Returns the arrays of an export as this release would have saved them."""
    arrays = dict(saved)
    for state, by_path in _names.index(saved).items():
        for fields in by_path.values():
            for names in fields.values():
                _repeat_scales(arrays, names, wanted)
        if state.class_name in _HAD_MARKS:
            _remove_marks(arrays, by_path)
    for name in saved:
        _widen_stock_state(arrays, name, wanted)
        _rename_lookahead_setting(arrays, name, wanted)
    return arrays


def _repeat_scales(arrays: Arrays, names: _names.ValueNames, wanted: dict[str, Place]) -> None:
    """Format version 1 gave a narrow stack one int8 scale a layer, where it now has one a row."""
    if names.keys() != {"codes", "scales"}:
        return
    shape = arrays[names["codes"]].shape
    template = wanted.get(names["scales"])
    row_axes = formats.row_axes(shape) if template is None else len(shape_of(template.array))
    scales = arrays[names["scales"]]
    if 0 < scales.ndim < (row_axes or 0):
        arrays[names["scales"]] = with_axes_of(scales, shape[:row_axes])


def _remove_marks(arrays: Arrays, by_path: dict[str, dict[str, _names.ValueNames]]) -> None:
    """Release 0.2 marked a weight that had joined late by a negative second moment, or scale.

    Its moment was then too young for the shared step count. So it is raised to a typical one, as
    that of a weight that joins today is. The sign of `b2` said whether any marks remained.
    """
    betas = by_path.get("", {}).get("betas", {}).get("")
    if betas is not None and arrays[betas].dtype.kind == "f":
        arrays[betas] = abs(arrays[betas])

    codes_of = {}  # By the name of each array that has the signs.
    for fields in by_path.values():
        names = fields.get("nu", {})
        signed = names.get("scales") or names.get("codes") or names.get("")
        if signed is not None and jnp.issubdtype(arrays[signed].dtype, jnp.floating):
            codes_of[signed] = names.get("codes") if "scales" in names else None

    is_late = {name: np.signbit(arrays[name]) for name in codes_of}
    if not any(flags.any() for flags in is_late.values()):
        return
    typical = _moments.typical(arrays[name][~flags] for name, flags in is_late.items())
    for name, codes in codes_of.items():
        old = arrays[name]
        raised = np.maximum(abs(old), typical).astype(old.dtype)
        arrays[name] = np.where(is_late[name], raised, old)
        if codes is not None and arrays[codes].shape[: old.ndim] == old.shape:
            arrays[codes] = arrays[codes].copy()
            arrays[codes][is_late[name]] = np.iinfo(np.uint8).max  # That is the scale itself.


def _widen_stock_state(arrays: Arrays, name: str, wanted: dict[str, Place]) -> None:
    """Inside `lazy`, format version 1 left stock optax's state in the dtype of the weights."""
    place = wanted.get(name)
    if place is None or base.is_ours(place.state):
        return
    if is_half(arrays[name]) and getattr(place.array, "dtype", None) == np.float32:
        arrays[name] = arrays[name].astype(np.float32)


def _rename_lookahead_setting(arrays: Arrays, name: str, wanted: dict[str, Place]) -> None:
    """`optax.inject_hyperparams` saved the second names that `lookahead` had for its arguments."""
    state, field, setting = _names.parse(name)
    if field != "hyperparams" or setting not in _LOOKAHEAD_NAMES or name in wanted:
        return
    new_name = state.name(field, _LOOKAHEAD_NAMES[setting])
    if new_name in wanted:
        arrays.setdefault(new_name, arrays.pop(name))
