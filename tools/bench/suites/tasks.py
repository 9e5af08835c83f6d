"""How the six networks split among more threads than this machine may have. See splits.py."""

from collections import Counter
from collections.abc import Callable

import torch

import convdrop.torch
from report import heading, row
from run import Run
from suites.splits import Split, splits_of
from workloads import models

THREADS = 32
NETWORKS = list(models.NETWORKS)[:6]
TRAINING_BATCH = 4  # of the image classifiers
LISTED = 3


def workloads(name: str) -> dict[str, Callable[[], object]]:
    model, x = models.build(name)
    convdrop.torch.convert(model)
    batch = models.example((TRAINING_BATCH, *x.shape[1:])) if x.shape == models.IMAGE else x

    def train() -> None:
        model(batch).square().mean().backward()

    return {"inference": torch.no_grad()(lambda: model(x)), "training": train}


def summary(steps: list[Split]) -> list[str]:
    cost, loops = sum(step.cost for step in steps), [loop for step in steps for loop in step.loops]
    wide = sum(loop.cost for loop in loops if min(loop.tasks, loop.workers) == THREADS)
    serial = sum(loop.cost for loop in loops if loop.is_serial)
    evenness = cost / THREADS / sum(step.span for step in steps)
    return [
        str(len(steps)),
        f"{wide / cost:.1%}",
        f"{serial / cost:.2%}",
        f"{evenness:.0%}",
    ]


def tasks(run: Run) -> None:
    found = {
        f"{name}, {mode}": splits_of(function, THREADS)
        for name in run.networks(NETWORKS)
        for mode, function in workloads(name).items()
    }
    columns = ["Steps", f"Cost with a task for all {THREADS}", "Serial cost", "Evenness"]
    heading(f"Converted networks, planned for {THREADS} threads: counts, not times", ["Network", *columns])
    for label, steps in found.items():
        row([label, *summary(steps)])
    heading("The steps that leave the most idle", ["Network", "Step", "Tasks", "Evenness", "Idle share of all spans"])
    for label, steps in found.items():
        idle, named = Counter[str](), {step.name: step for step in steps}
        for step in steps:
            idle[step.name] += step.span - step.cost / THREADS
        for name, lost in idle.most_common(LISTED):
            step, share = named[name], lost / sum(each.span for each in steps)
            row([label, name, str(step.tasks), f"{step.cost / THREADS / step.span:.0%}", f"{share:.1%}"])
