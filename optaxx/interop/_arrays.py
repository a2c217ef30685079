"""Moving arrays in and out, without importing the frameworks that they come from."""

import math
from collections.abc import Iterable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._state.host_memory import is_on_host
from optaxx._types import Shape
from optaxx.interop import _shards


def to_numpy(x: object) -> np.ndarray:
    """Returns a dense, contiguous copy, of a PyTorch or Paddle tensor too."""
    if detach := getattr(_shards.whole(x), "detach", None):
        tensor = detach().cpu()
        if is_sparse_tensor(tensor):
            tensor = tensor.to_dense()
        is_bfloat16 = "bfloat16" in str(tensor.dtype)
        x = tensor.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
    array = np.array(x, order="C")

    # `np.savez` knows no bfloat16, and gives back two raw bytes for each.
    if array.dtype.type is np.void and array.itemsize == 2:
        return array.view(jnp.bfloat16)
    return array


def named_array(name: object, x: object) -> np.ndarray:
    """Like `to_numpy`, but an error gives the name under which the value was saved."""
    try:
        return to_numpy(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error


def exactly(x: np.ndarray, dtype: np.dtype, shape: Shape | None = None) -> np.ndarray:
    """Returns `x` in this dtype and shape, as far as only its file's format has changed those.

    JSON makes all numbers 64 bits wide, and forgets the shape of what is empty. Some writers give
    a scalar one axis.
    """
    if shape is not None:
        both_empty = x.size == 0 and math.prod(shape) == 0
        if both_empty or (x.shape == (1,) and shape == ()):
            x = x.reshape(shape)

    narrower = []
    if x.dtype == np.int64:
        narrower = [dtype]
    elif x.dtype == np.float64:
        narrower = [dtype, np.float32]
    for candidate in narrower:
        with np.errstate(all="ignore"):
            narrowed = x.astype(candidate)
            if np.array_equal(np.real(narrowed).astype(x.dtype), x, equal_nan=True):
                return narrowed
    return x


def whole_number(x: np.ndarray | jax.Array | None) -> int | None:
    """Returns the int32 that a saved scalar holds, if it holds one."""
    x = exactly(np.asarray(x), np.dtype("int32"), ())
    return int(x) if x.dtype == np.int32 and not x.ndim else None


def is_sparse_tensor(x: object) -> bool:
    """Whether it is one of PyTorch's sparse tensors."""
    return "sparse" in str(getattr(x, "layout", ""))


def tensor_shape(x: object) -> Shape:
    """Returns the shape of any framework's array, without copying it."""
    return tuple(np.shape(cast(np.ndarray, x)))


def type_of(x: np.ndarray | jax.ShapeDtypeStruct) -> str:
    """Returns a description such as `float32[2, 3]`."""
    return f"{x.dtype}{list(x.shape)}"


def placed_like(value: np.ndarray, template: jax.Array) -> jax.Array:
    """Returns `value` on the template's devices, in its dtype and in a buffer of its own."""
    value = np.array(value, jnp.result_type(template))
    sharding = getattr(template, "sharding", None)
    if sharding is None or not getattr(template, "committed", True):
        return jnp.array(value)
    array = jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
    # Only `device_put` gives an array the type that says that it is on the host.
    return jax.device_put(array, sharding, may_alias=False) if is_on_host(template) else array


def require_fit(
    missing: Iterable[object], surplus: Iterable[object], misshapen: Iterable[str], hint: str = ""
) -> None:
    """Raises one error that lists everything that does not fit."""
    lines = [
        *(f"missing: {key}" for key in missing),
        *(f"surplus: {key}" for key in surplus),
        *(f"misshapen: {problem}" for problem in misshapen),
    ]
    if lines:
        listed = "\n  ".join(["The two states do not fit each other:", *lines])
        raise ValueError(f"{listed}\n{hint}".rstrip())


def with_axes_of(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Returns `x` with last axes added or removed to give this shape, if that loses nothing."""
    if x.shape == shape[: x.ndim]:
        return np.broadcast_to(np.expand_dims(x, tuple(range(x.ndim, len(shape)))), shape)
    if not x.size or x.shape[: len(shape)] != shape:
        return x
    first = x[(..., *[0] * (x.ndim - len(shape)))]
    is_a_broadcast = not any(x.strides[len(shape) :])
    is_repeated = is_a_broadcast or np.array_equal(
        x, with_axes_of(first, x.shape), x.dtype.kind == "f"
    )
    return first if is_repeated else x
