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


def kernels(program: jax.stages.Compiled, *, every_round: bool = False) -> list[Kernel]:
    """What one step runs: the costliest branch of a conditional, and by default a loop once."""
    text = program.as_text()
    return list(_run(re.search(r"^ENTRY (%\S+)", text, re.M)[1], _bodies(text), every_round))


def matmul_flops(program: jax.stages.Compiled) -> int:
    """The operations of one step's matrix products, in every round of its loops."""
    bodies = _bodies(program.as_text())

    def within(name: str) -> int:
        lines = [_INSTRUCTION.match(line).groups() for line in bodies[name].splitlines()]
        arrays, total = {name: _arrays(shape) for name, shape, _, _ in lines}, 0
        for name, _, op, rest in lines:
            if op == "dot":
                left = arrays[re.search(r"%[\w.-]+", rest)[0]][0].shape
                summed = left[int(re.search(r"lhs_contracting_dims=\{(\d+)\}", rest)[1])]
                total += 2 * summed * math.prod(arrays[name][0].shape)
            total += sum(map(within, re.findall(r"calls=(%[\w.-]+)", rest)))
        return total

    found = kernels(program, every_round=True)
    return sum(within(x) for k in found for x in re.findall(r"calls=(%[\w.-]+)", k.text))


def _bodies(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))


def _run(name: str, bodies: dict[str, str], every_round: bool) -> Iterator[Kernel]:
    values: dict[str, list[Array]] = {}
    for line in bodies[name].splitlines():
        name, shape, op, rest = _INSTRUCTION.match(line).groups()
        values[name] = _arrays(shape)
        operands, _, attributes = rest.partition(")")
        called = [x for x in re.findall(r"%[\w.-]+", attributes) if x in bodies]
        if op in ("conditional", "while", "call"):
            yield Kernel(op, [], [], line)
            branches = (list(_run(x, bodies, every_round)) for x in called)
            costliest = max(branches, key=lambda branch: sum(k.bytes_moved for k in branch))
            rounds = every_round and re.search(r'known_trip_count":\{"n":"(\d+)"', attributes)
            yield from costliest * (int(rounds[1]) if rounds else 1)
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
