"""The suites of whole programs under `enable`, and of the operations that were added for them."""

import re
from contextlib import ExitStack

from report import check, heading, row
from workers import KEEP_MEMORY, Worker, race

NAMES = ["hyperprior", "segmentation", "diffusion", "speech", "vocoder", "whisper", "recogniser"]


def start(stack: ExitStack, threads: int, *modes: bool | None) -> list[Worker]:
    """A mode is `strict`, or None for plain PyTorch."""
    workers = [stack.enter_context(Worker("Programs", threads, USE_HUB_KERNELS="0", **KEEP_MEMORY)) for _ in modes]
    for worker, strict in zip(workers, modes, strict=True):
        if strict is not None:
            worker.ask("route", strict)
    return workers


def programs(threads: int, rounds: int, pattern: str) -> None:
    heading(
        "Whole programs, from the seed on", ["Program", "PyTorch, s", "Of that time, with `enable`", "With `strict`"]
    )
    for name in [name for name in NAMES if re.search(pattern, name)]:
        with ExitStack() as stack:
            workers = start(stack, threads, None, False, True)
            # The small one brings in the libraries.
            for worker in workers:
                worker.ask("seconds_of", name, False)
            turns = [[worker.ask("seconds_of", name, True) for worker in workers] for _ in range(min(rounds, 3))]
        plain, *routed = map(min, zip(*turns, strict=True))
        row([name, f"{plain:.2f}", *[f"{each / plain:.2f}x" for each in routed]])


def program_operations(threads: int, rounds: int, pattern: str) -> None:
    heading("Their operations, with any gradients", ["Operation", "convdrop, ms", "PyTorch, ms", "Against PyTorch"])
    with ExitStack() as stack:
        workers = start(stack, threads, False, None)
        for name in [name for name in workers[0].ask("operation_names") if re.search(pattern, name)]:
            (ours, plain), results = race([(worker, ("operation", name)) for worker in workers], rounds)
            check(name, *results, 2e-2)
            row([name, f"{ours * 1e3:.2f}", f"{plain * 1e3:.2f}", f"{plain / ours:.2f}x"])
