"""A training step on cores that it has to share."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import mean, median

from report import check, heading, row
from run import Run
from workers import KEEP_MEMORY, Worker

SECONDS = 1.5
WORKLOADS = {
    "Small CNN": ("layers.Convdrop", "small_cnn"),
    "CNN, batch 64": ("layers.Convdrop", "network", "CNN training step, batch 64"),
    "Small CNN in PyTorch, converted": ("layers.Torch", "converted_small_cnn"),
    "Small CNN in PyTorch, as it is": ("layers.Torch", "small_cnn"),
}


@contextmanager
def only_cpus(count: int) -> Iterator[None]:
    """Confines the processes that start meanwhile, so that a larger machine has no spare core for the neighbour."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def together(*workers: Worker) -> float:
    """The mean seconds of a call, while all the workers run theirs. The fastest call would hide the stalls."""
    for worker in workers:
        worker.send("mean_time", 0, SECONDS)
    return mean(worker.receive() for worker in workers)


def beside_a_busy_process(worker: Worker) -> float:
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            assert busy.stdout
            busy.stdout.readline()
            return together(worker)
        finally:
            busy.kill()


def shared(run: Run) -> None:
    columns = ["1 thread alone, ms", f"{run.threads} threads alone", "Beside a busy process", "Two copies at once"]
    title = f"A training step on {run.threads} shared CPUs: its mean time, as a multiple of the first column"
    heading(title, ["Workload", *columns])
    for name in run.layers(WORKLOADS):
        engine, *workload = WORKLOADS[name]
        with only_cpus(run.threads), ExitStack() as stack:
            counts = (1, run.threads, run.threads)
            workers = [stack.enter_context(run.fresh(engine, count, **KEEP_MEMORY)) for count in counts]
            single, first, second = workers
            for result in (results := [worker.ask("prepare", 0, *workload) for worker in workers]):
                check(name, result, results[0])
            turns = [
                (together(single), together(first), beside_a_busy_process(first), together(first, second))
                for _ in range(run.rounds)
            ]
        alone, *others = map(median, zip(*turns, strict=True))
        row([name, f"{alone * 1e3:.1f}", *(f"{time / alone:.2f}x" for time in others)])
