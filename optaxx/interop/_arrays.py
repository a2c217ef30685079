"""Moving arrays in and out, without importing the frameworks that they come from."""

from collections.abc import Iterable
from typing import Protocol, Self, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np

from optaxx._types import Shape


class _Tensor(Protocol):
    """PyTorch's or Paddle's."""

    @property
    def dtype(self) -> object: ...
    def detach(self) -> Self: ...
    def cpu(self) -> Self: ...
    def to_dense(self) -> Self: ...
    def float(self) -> Self: ...
    def numpy(self) -> np.ndarray: ...


def to_numpy(x: object) -> np.ndarray:
    """A dense, contiguous copy, of a PyTorch or Paddle tensor too."""
    if _is_tensor(x):
        x = x.detach().cpu()
        x = x.to_dense() if is_sparse(x) else x
        x = x.float().numpy().astype(jnp.bfloat16) if "bfloat16" in str(x.dtype) else x.numpy()
    return np.array(x, order="C")


def _is_tensor(x: object) -> TypeGuard[_Tensor]:
    return hasattr(x, "detach")


def is_sparse(x: object) -> bool:
    """Whether it is one of PyTorch's sparse tensors."""
    return "sparse" in str(getattr(x, "layout", ""))


def shape_of(x: object) -> Shape:
    """The shape of any framework's array, without copying it."""
    return tuple(np.shape(cast(np.ndarray, x)))


def type_of(x: np.ndarray | jax.ShapeDtypeStruct) -> str:
    """Such as `float32[2, 3]`."""
    return f"{x.dtype}{list(x.shape)}"


def placed_like(value: np.ndarray, template: jax.Array) -> jax.Array:
    """`value` on the template's devices, in its dtype and in a buffer of its own."""
    value = np.array(value, jnp.result_type(template))
    sharding = getattr(template, "sharding", None)
    if sharding is None or not getattr(template, "committed", True):
        return jnp.array(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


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
