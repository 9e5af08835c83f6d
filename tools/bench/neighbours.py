"""Times a workload on cores that it has to share."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean

from workers import Worker

SECONDS = 1.5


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
