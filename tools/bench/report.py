"""Markdown tables, and the check of what they time."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

import numpy as np


def check(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> None:
    tolerance = tolerance or (1e-4 if found.dtype == np.float32 else 1e-12)
    error = np.linalg.norm((found - expected).ravel()) / np.linalg.norm(expected.ravel())
    if found.shape != expected.shape or not error < tolerance:
        sys.exit(f"bench: {what} differs from its peer by {error:.2g}")


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n**{title}**\n")
    row(columns)
    row(["---"] * len(columns))


def row(values: Iterable[str]) -> None:
    print("|", " | ".join(values), "|", flush=True)


def summarise(groups: Mapping[str, Mapping[str, float]]) -> None:
    """A line for each group of named ratios. A ratio is the peer's time over convdrop's."""
    print()
    for label, ratios in groups.items():
        if ratios:
            worst, mean = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
            print(f"- {label}: geometric mean {mean:.2f}x of {len(ratios)}; lowest {ratios[worst]:.2f}x ({worst})")
