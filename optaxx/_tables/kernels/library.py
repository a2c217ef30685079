"""Loading the compiled kernels, and calling one."""

import ctypes
import functools
import importlib.util
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

_NAMES = "group", "pool", "squares", "add", "dots", "take", "put"
_REINSTALL = "Install optaxx again, with a C++ compiler."
_REBUILD = (
    "To build them for the jaxlib that you have, install setuptools, and then optaxx again with "
    "pip's --no-build-isolation --force-reinstall --no-deps --no-cache-dir."
)
_NEWEST_TRIED = [0, 12]  # Up to this version, jaxlib accepts kernels built for an older one.


def path() -> str | None:
    """Returns where the compiled kernels are, or `None` if they were not built."""
    spec = importlib.util.find_spec("optaxx._tables.kernels._rows")
    return None if spec is None else spec.origin


@functools.cache
def why_unavailable() -> str | None:
    """Returns why the kernels cannot be used, or `None` once they are registered with XLA."""
    file = path()
    if file is None:
        return f"The native kernels were not built. {_REINSTALL}"
    try:
        library = ctypes.CDLL(file)
    except OSError as error:
        return f"The native kernels cannot be loaded: {error}. {_REINSTALL}"

    # After a pull, an editable install has new sources beside the old build.
    if ctypes.c_uint32.in_dll(library, "optaxx_source_checksum").value != _source_checksum():
        return f"The native kernels were built from other sources. {_REINSTALL}"
    built_for = ctypes.c_char_p.in_dll(library, "optaxx_jaxlib_version").value or b""
    if _release(built_for.decode()) > _release(jaxlib.version.__version__):
        return f"The native kernels need jaxlib {built_for.decode()} or later. {_REBUILD}"

    # A kernel that XLA refuses while it starts would stop JAX itself. Later it only raises here.
    if not _is_sure_to_accept():
        jax.local_devices(backend="cpu")
    try:
        for name in _NAMES:
            handler = jax.ffi.pycapsule(library[f"optaxx_{name}"])
            jax.ffi.register_ffi_target(f"optaxx_{name}", handler, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        return f"This version of JAX refuses the native kernels: {error}. {_REBUILD}"
    return None


def register_if_safe() -> None:
    """Registers the kernels before any step is traced, as a serialized executable needs.

    An import must not start JAX's back end, which `why_unavailable` does on a newer jaxlib.
    """
    if _is_sure_to_accept():
        why_unavailable()


def _is_sure_to_accept() -> bool:
    return _release(jaxlib.version.__version__)[:2] <= _NEWEST_TRIED


def call(
    name: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: jax.Array | None,
    **attributes: int,
) -> Sequence[jax.Array]:
    """Calls a function of `rows.cc`. `None` stands for factors that are all 1."""
    kernel = jax.ffi.ffi_call(f"optaxx_{name}", results)
    numbers = {key: np.int64(value) for key, value in attributes.items()}
    return kernel(*map(_or_empty, operands), **numbers)


def call_in_place(
    name: str, table: jax.Array, *operands: jax.Array | None, depth: int = 1
) -> jax.Array:
    """Calls a function of `rows.cc` that changes some rows of a table, and returns that table.

    The first `depth` axes of the table count its rows.
    """
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    kernel = jax.ffi.ffi_call(f"optaxx_{name}", result, input_output_aliases={0: 0})
    return kernel(table, *map(_or_empty, operands), depth=np.int64(depth))


def _or_empty(operand: jax.Array | None) -> jax.Array:
    return jnp.zeros(0, jnp.float32) if operand is None else operand


def _source_checksum() -> int:
    """Returns the number that `setup.py` would compile into the kernels now."""
    sources = sorted(x for x in Path(__file__).parent.iterdir() if x.suffix in (".cc", ".h"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:3] if part.isdigit()]
