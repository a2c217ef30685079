"""Muon's step on one layer of a transformer, compiled for an H100."""

from benchmarks import dense, pages
from benchmarks.accelerators import counts, steps
from benchmarks.accelerators.targets import GPU

MATRICES = [shape for shape in steps.ONE_LAYER[1:] if len(shape) == 2]


def measure() -> list[tuple[float, float, float]]:
    """GFLOPs, bytes a parameter and megabytes of scratch: ours, and then optax's."""
    programs = (steps.dense_step(MATRICES, tx)(GPU) for tx in dense.MUON)
    return [
        (
            counts.matmul_flops(x) / 1e9,
            sum(k.bytes_moved for k in counts.kernels(x, every_round=True)) / steps.size(MATRICES),
            counts.count(x).scratch / 1e6,
        )
        for x in programs
    ]


def report() -> str:
    cells = (f"{ours:.0f} / {stock:.0f}" for ours, stock in zip(*measure(), strict=True))
    return pages.table([GPU, "GFLOPs", "Bytes a parameter", "Scratch, MB"], [["Muon", *cells]])
