"""The chart of the frozen networks, and that of the layers. A ratio is the peer's time over convdrop's."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from workloads.layers import LAYOUTS, PASSES


def save(figure: Figure, path: Path) -> None:
    # An SVG keeps its text as text, and is the same file for the same times.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "convdrop"}):
        figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw_networks(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`ratios` is by peer, and then by network."""
    names, height = list(next(iter(ratios.values()))), 0.8 / len(ratios)
    figure = Figure(figsize=(9, 1.3 + (0.15 + 0.14 * len(ratios)) * len(names)), layout="constrained")
    axes = figure.subplots()
    for at, (peer, found) in enumerate(ratios.items()):
        places = [index - 0.4 + (at + 0.5) * height for index in range(len(names))]
        bars = axes.barh(places, [ratio - 1 for ratio in found.values()], height, left=1, label=peer)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in found.values()], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="convdrop's speed, as a multiple of each peer's", ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.1)
    left, right = axes.get_xlim()
    ticks = [tick for tick in (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 8) if left <= tick <= right]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(ratios), frameon=False)
    save(figure, path)


def draw_layers(ratios: Mapping[tuple[str, str, str], float], path: Path) -> None:
    """`ratios` is by layer, pass and layout."""
    names = list(dict.fromkeys(name for name, _, _ in ratios))
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(names)), layout="constrained")
    for axes, layout in zip(figure.subplots(1, 2, sharex=True, sharey=True), LAYOUTS, strict=True):
        for which, marker in zip(PASSES, "os^", strict=True):
            found = [ratios[name, which, layout] for name in names]
            axes.plot(found, range(len(names)), marker, markersize=5, label=which)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"{layout} layout", xscale="log", xlabel="times PyTorch's speed", ylim=(len(names) - 0.5, -0.5))
        axes.set_xticks([1, 2, 4, 8, 16, 32], ["1", "2", "4", "8", "16", "32"])
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, path)
