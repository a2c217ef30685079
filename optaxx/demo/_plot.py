"""The demo's curves."""

import os
from pathlib import Path


def check(path: Path) -> None:
    """Raises now, rather than after training, if the plot could not be written."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError("must end in an image format, such as .png, .svg or .pdf")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError("is not a file in a folder that can be written to")


def save(path: Path, log: list[dict[str, float]], baseline: float) -> None:
    """Draws the losses and the loss scale, and replaces `path` atomically."""
    from matplotlib.figure import Figure

    def curve(key: str) -> tuple[list[float], list[float]]:
        return [row["attempt"] for row in log], [row[key] for row in log]

    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, scales = figure.subplots(1, 2)
    losses.plot(*curve("train"), ".-", label="training")
    losses.plot(*curve("held_out"), ".-", label="held out")
    losses.axhline(baseline, color="grey", linestyle="--", label="byte frequencies")
    losses.set(xlabel="step", ylabel="loss (nats a byte)", title="Loss")
    losses.legend()
    scales.plot(*curve("loss_scale"), ".-")
    scales.set_yscale("log", base=2)
    title = f"Loss scale (skipped steps: {log[-1]['skipped_steps']:.0f})"
    scales.set(xlabel="step", ylabel="scale", title=title)
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        figure.savefig(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
