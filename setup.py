"""Builds the native kernels. Everything else about the package is in `pyproject.toml`."""

import zlib
from importlib.metadata import distribution
from pathlib import Path

from setuptools import Extension, setup

sources = sorted(x for x in Path("optaxx/_tables/kernels").iterdir() if x.suffix in (".cc", ".h"))
jaxlib = distribution("jaxlib")

kernels = Extension(
    "optaxx._tables.kernels._rows",
    sources=["optaxx/_tables/kernels/rows.cc"],
    include_dirs=[str(jaxlib.locate_file("jaxlib/include"))],
    # `library.py` refuses kernels whose sources have changed, or that are newer than its jaxlib.
    define_macros=[
        ("JAXLIB_VERSION", f'"{jaxlib.version}"'),
        ("SOURCE_CHECKSUM", str(zlib.crc32(b"".join(x.read_bytes() for x in sources)))),
    ],
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"],
    optional=True,  # With no compiler, each kernel's twin in plain JAX takes its place.
)

setup(ext_modules=[kernels], options={"build_ext": {"force": True}})
