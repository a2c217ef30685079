"""The ratios as a picture."""

from pathlib import Path

Ratios = dict[str, float]


def save(path: Path, results: dict[str, Ratios]) -> None:
    from matplotlib.figure import Figure

    # Comparisons of optaxx with itself stay in the tables.
    results = {
        name: peers
        for name, ratios in results.items()
        if (peers := {peer: x for peer, x in ratios.items() if not peer.startswith("itself")})
    }
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = dict.fromkeys(peer for ratios in results.values() for peer in ratios)
    for peer, marker in zip(peers, "osD^vP", strict=False):
        points = [(r[peer], y) for y, r in enumerate(results.values()) if peer in r]
        axes.scatter(*zip(*points, strict=True), label=peer, marker=marker, zorder=2)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvspan(axes.get_xlim()[0], 1, color="red", alpha=0.08, label="optaxx is slower")
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlabel="the peer's time over optaxx's", ylim=(len(results) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    draft = path.with_name(f".{path.name}")
    figure.savefig(draft, dpi=90)
    draft.replace(path)
