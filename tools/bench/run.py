"""What a suite is given: the command's options, and workers that end with the suite."""

import re
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property

from engines.exports import CACHE
from report import check
from workers import KEEP_MEMORY, Worker, race

ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    # A pool of compilers would stay behind, and would not be stopped with its worker.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_FREEZING": "1",
    "USE_HUB_KERNELS": "0",
}


class Run(ExitStack):
    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.options, self.threads, self.rounds = options, options.threads, options.rounds

    def layers(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if re.search(self.options.layers, name)]

    def networks(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if re.search(self.options.networks, name)]

    def fresh(self, engine: str, threads: int | None = None, **environment: str) -> Worker:
        """A worker with malloc's defaults, which the caller ends."""
        return Worker(engine, threads or self.threads, **{**ENVIRONMENT, **environment})

    def start(self, engine: str, threads: int | None = None, **environment: str) -> Worker:
        """A worker to time calls in."""
        return self.enter_context(self.fresh(engine, threads, **KEEP_MEMORY, **environment))

    @cached_property
    def ours(self) -> Worker:
        return self.start("layers.Convdrop")

    @cached_property
    def torch(self) -> Worker:
        return self.start("layers.Torch")

    @cached_property
    def machine(self) -> Worker:
        return self.start("machine.Machine", CONVDROP_ISA=self.ours.ask("isa"))

    def times(self, ours: Worker, peer: Worker, *workload: object, tolerance: float | None = None) -> list[float]:
        """Our seconds and the peer's, for a workload whose results agree."""
        times, results = race([(ours, workload), (peer, workload)], self.rounds)
        check(str(workload), *results, tolerance)
        return times
