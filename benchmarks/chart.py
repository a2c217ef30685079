"""The headline ratios as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {"optax": "C0", "PyTorch": "C1", "Paddle": "C2"}
_THICKNESS = 0.27


def save(path: Path, ratios: dict[str, dict[str, float]]) -> None:
    """Draws a bar from 1 to each ratio. They go by the step's title, and then by peer."""
    figure = Figure(figsize=(9, 1 + 0.5 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for row, by_peer in enumerate(ratios.values()):
        for k, (peer, ratio) in enumerate(by_peer.items()):
            place = row + (k - (len(by_peer) - 1) / 2) * _THICKNESS
            legend[f"than {peer}"] = axes.barh(
                place, ratio - 1, _THICKNESS, left=1, color=_COLOURS[peer]
            )
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(xlabel="how many times faster optaxx is", ylim=(len(ratios) - 0.5, -0.5))
    axes.legend(legend.values(), legend.keys(), loc="lower right")
    draft = path.with_name(f".{path.name}")
    figure.savefig(draft, dpi=90)
    draft.replace(path)
