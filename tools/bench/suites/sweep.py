"""The search for cliffs: seeded convolutions and products against eager PyTorch, each in its three passes."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from report import check, heading, row
from run import Run
from workers import Worker
from workloads.layers import PASSES
from workloads.sweep import Case, Product, cases

CLIFF = 0.6
# Two short turns settle most passes. One that is not then far ahead gets all its turns, and longer ones.
FIRST_TURNS, FIRST_SECONDS, SECONDS, FAR_AHEAD = 2, 0.002, 0.006, 1.3


class Cell(NamedTuple):
    ratio: float  # the peer's time over ours
    call: str
    which: str


def measure(ours: Worker, peer: Worker, case: Case, which: str, rounds: int) -> float:
    """The peer's time over ours."""
    workload = (
        ("product", case, which) if isinstance(case, Product) else ("convolution", case, which, "default", "float32")
    )
    found, expected = (worker.ask("prepare", 0, *workload) for worker in (ours, peer))
    check(f"{case}, {which}", found.squeeze(), expected.squeeze())
    times: list[list[float]] = []

    def ratio_after(turns: int, seconds: float) -> float:
        times.extend([worker.ask("time", 0, seconds) for worker in (ours, peer)] for _ in range(turns))
        our_time, peer_time = map(min, zip(*times, strict=True))
        return peer_time / our_time

    ratio = ratio_after(FIRST_TURNS, FIRST_SECONDS)
    return ratio if ratio >= FAR_AHEAD else ratio_after(rounds, SECONDS)


def summary(label: str, cells: Sequence[Cell]) -> list[str]:
    ratios = [cell.ratio for cell in cells]
    level, cliffs = sum(ratio >= 1 for ratio in ratios) / len(ratios), sum(ratio < CLIFF for ratio in ratios)
    return [
        label,
        str(len(ratios)),
        f"{geometric_mean(ratios):.2f}x",
        f"{level:.1%}",
        str(cliffs),
        f"{min(ratios):.2f}x",
    ]


def sweep(run: Run) -> None:
    kinds: dict[str, list[Cell]] = {}
    for kind, case in cases(run.options.seed):
        if run.layers([kind]):
            for which in PASSES:
                ratio = measure(run.ours, run.torch, case, which, run.rounds)
                kinds.setdefault(kind, []).append(Cell(ratio, str(case), which))
    if not kinds:
        return
    everything = [cell for cells in kinds.values() for cell in cells]
    columns = ["Kind", "Passes", "Geometric mean", "At 1.0x or better", f"Under {CLIFF}x", "Lowest"]
    heading(f"The sweep of seed {run.options.seed}, against PyTorch", columns)
    for kind, cells in {**kinds, "All": everything}.items():
        row(summary(kind, cells))
    heading("The passes that lose", ["Call", "Pass", "Against PyTorch"])
    for cell in sorted(everything):
        if cell.ratio < 1:
            row([cell.call, cell.which, f"{cell.ratio:.2f}x"])
