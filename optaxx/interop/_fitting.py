"""Fitting one weight's saved arrays to its new shape and format: all of them, or none."""

from collections.abc import Mapping
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from optaxx._precision.storage import formats, int8
from optaxx._state.classes import Quantized
from optaxx.interop._arrays import exactly, to_numpy, type_of
from optaxx.interop._report import Report, can_resize

Value: TypeAlias = list[np.ndarray]
"""One array, or the codes and the scales of int8 state."""


class UnusableError(Exception):
    """Some saved arrays cannot be used. The message is a clause that names the one at fault."""


def damaged(fault: str) -> ValueError:
    return ValueError(f"saved is damaged: {fault}.")


def read(name: str, parts: Mapping[str, np.ndarray], dtype: np.dtype, codec: int8.Codec) -> Value:
    """Returns a saved value, or raises if it is damaged. `dtype` is what it may have had."""
    array = parts.get("", parts.get("codes"))
    scales = parts.get("scales")
    if array is None:
        raise damaged(f"{name} is missing" if scales is None else f"{name} has no codes")
    if array.dtype.kind in "OSU":
        raise damaged(f"{name} holds no numbers")
    if scales is None:
        if "codes" in parts and array.dtype.kind in "iu":
            raise damaged(f"{name} has codes but no scales")
        return [exactly(array, dtype)]

    codes = exactly(array, codec.dtype)
    scales = exactly(scales, np.dtype("float32"))
    has_its_rows = scales.ndim and scales.shape == codes.shape[: scales.ndim]
    if codes.dtype != codec.dtype or scales.dtype.kind != "f" or not has_its_rows:
        raise damaged(f"{name} has codes {type_of(codes)} and scales {type_of(scales)}")
    return [codes, scales]


def read_for(name: str, parts: Mapping[str, np.ndarray], fresh: Value, codec: int8.Codec) -> Value:
    """Returns the saved value that is to replace `fresh`, or raises if it cannot."""
    wanted = _as_floats(fresh)
    first, *scales = read(name, parts, wanted.dtype, codec)
    value = [exactly(first, first.dtype, wanted.shape), *scales]
    dtypes = {_as_floats(value).dtype, wanted.dtype}
    can_cast = len(dtypes) == 1 or all(jnp.issubdtype(x, jnp.floating) for x in dtypes)
    if not (can_cast and can_resize(value[0].shape, wanted.shape)):
        raise UnusableError(f"{name} has another shape or type, {type_of(first)}")
    return value


def fit(name: str, saved: Value, fresh: Value, codec: int8.Codec, report: Report) -> Value:
    """Returns as much of `saved` as fits, and the rest from `fresh`, in that one's format."""
    if not is_int8(saved) and not is_int8(fresh):
        return [report.fit(name, saved[0], fresh[0])]
    has_the_same_rows = [x.shape[1:] for x in saved] == [x.shape[1:] for x in fresh]
    if has_the_same_rows:  # Then no code need change.
        return [report.fit(name, old, new) for old, new in zip(saved, fresh, strict=True)]

    if is_int8(saved) != is_int8(fresh):
        report.changed(f"cast from {_format_of(saved)} to {_format_of(fresh)}", name)
    values = report.fit(name, decoded(saved, codec), decoded(fresh, codec))
    return in_format_of(fresh, values, codec)


def in_format_of(model: Value, values: np.ndarray, codec: int8.Codec) -> Value:
    """Returns floats in the format of another value."""
    if not is_int8(model):
        return [values.astype(model[0].dtype)]
    return encoded(values, model[1].ndim, codec)


def encoded(values: np.ndarray, row_axes: int, codec: int8.Codec) -> Value:
    """Returns the nearest int8, with scales that have this many axes."""
    array = jnp.asarray(values)
    return [to_numpy(x) for x in codec.to_nearest(array, array, row_axes)]


def decoded(value: Value, codec: int8.Codec) -> np.ndarray:
    """Returns a value in float32."""
    arrays = [jnp.asarray(x) for x in value]
    stored = Quantized(*arrays) if is_int8(value) else arrays[0]
    return np.asarray(formats.decode(stored, codec), "float32")


def is_int8(value: Value) -> bool:
    return len(value) == 2


def _format_of(value: Value) -> str:
    return "int8" if is_int8(value) else str(value[0].dtype)


def _as_floats(value: Value) -> np.ndarray:
    """Returns a stand-in with the shape and dtype of the decoded value."""
    if is_int8(value):
        return np.broadcast_to(np.float32(0), value[0].shape)
    return value[0]
