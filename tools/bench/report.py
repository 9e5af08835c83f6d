"""Markdown tables, the check of what they time, and the chart of the layers."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
from workloads import LAYOUTS, PASSES


@dataclass
class Cell:
    layer: str
    which: str
    layout: str
    ratio: float  # the peer's time over convdrop's


def check(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> None:
    tolerance = tolerance or (1e-4 if found.dtype == np.float32 else 1e-12)
    error = np.linalg.norm((found - expected).ravel()) / np.linalg.norm(expected.ravel())
    if found.shape != expected.shape or not error < tolerance:
        sys.exit(f"bench: {what} differs from its peer by {error:.2g}")


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(values: Iterable[str]) -> None:
    print("|", " | ".join(values), "|", flush=True)


def summarise(label: str, cells: Sequence[Cell]) -> None:
    if cells:
        worst, mean = min(cells, key=lambda cell: cell.ratio), geometric_mean(cell.ratio for cell in cells)
        lowest = f"{worst.ratio:.2f}x ({worst.layer}, {worst.which})"
        print(f"- {label}: geometric mean {mean:.2f}x of {len(cells)}; lowest {lowest}")


def draw_chart(cells: Sequence[Cell], path: str) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(cell.layer for cell in cells))
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(names)), layout="constrained")
    for axes, layout in zip(figure.subplots(1, 2, sharex=True, sharey=True), LAYOUTS, strict=True):
        for which, marker in zip(PASSES, "os^", strict=True):
            chosen = [cell for cell in cells if (cell.which, cell.layout) == (which, layout)]
            axes.plot(
                [c.ratio for c in chosen], [names.index(c.layer) for c in chosen], marker, markersize=5, label=which
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"{layout} layout", xscale="log", xlabel="times PyTorch's speed", ylim=(len(names) - 0.5, -0.5))
        axes.set_xticks([1, 2, 4, 8, 16, 32], ["1", "2", "4", "8", "16", "32"])
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
