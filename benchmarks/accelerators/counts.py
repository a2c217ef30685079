"""Counting what a compiled program does, from its optimised HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# These name a buffer, or prefetch one that is counted in the kernel that reads it.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|.*-(start|done)|opt-barrier"
)


class Array(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int


class Kernel(NamedTuple):
    op: str
    operands: list[Array]
    results: list[Array]
    text: str

    @property
    def bytes_moved(self) -> int:
        """Its operands and results, each taken whole."""
        return sum(x.nbytes for x in self.operands + self.results)

    @property
    def cycles(self) -> int:
        """The TPU compiler's estimate. It gives none for gathers, scatters or sorts."""
        return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', self.text)))


class Counts(NamedTuple):
    kernels: int
    bytes_moved: int
    scratch: int
    cycles: int


def count(program: jax.stages.Compiled) -> Counts:
    """The totals of one step. Arithmetic on scalars does not count as kernels."""
    found = kernels(program)
    return Counts(
        sum(any(x.shape for x in k.operands + k.results) for k in found),
        sum(k.bytes_moved for k in found),
        program.memory_analysis().temp_size_in_bytes,
        sum(k.cycles for k in found),
    )


def kernels(program: jax.stages.Compiled) -> list[Kernel]:
    """What one step runs, taking the costliest branch of a conditional, and a loop once."""
    text = program.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    return list(_run(re.search(r"^ENTRY (%\S+)", text, re.M)[1], bodies))


def _run(name: str, bodies: dict[str, str]) -> Iterator[Kernel]:
    values: dict[str, list[Array]] = {}
    for line in bodies[name].splitlines():
        name, shape, op, rest = _INSTRUCTION.match(line).groups()
        values[name] = _arrays(shape)
        operands, _, attributes = rest.partition(")")
        called = [x for x in re.findall(r"%[\w.-]+", attributes) if x in bodies]
        if op in ("conditional", "while", "call"):
            yield Kernel(op, [], [], line)
            branches = (list(_run(x, bodies)) for x in called)
            yield from max(branches, key=lambda branch: sum(k.bytes_moved for k in branch))
        elif not _FREE.fullmatch(op) and "ConcatBitcast" not in attributes:
            read = [
                x for operand in set(re.findall(r"%[\w.-]+", operands)) for x in values[operand]
            ]
            yield Kernel(op, read, values[name], line)


def _arrays(shape: str) -> list[Array]:
    out = []
    for bits, dims in _ARRAY.findall(shape):
        sizes = tuple(int(n) for n in dims.split(",") if n)
        out.append(Array(sizes, math.prod(sizes) * int(bits or 8) // 8))
    return out
