"""One device's memory and kernels. All work goes to the legacy default stream, and nothing here waits for it."""

import threading
from typing import Any

from convdrop._backend.cuda import compiler, driver, source
from convdrop._backend.cuda.context import Context
from convdrop._backend.cuda.launch import Budget, Launch
from convdrop._backend.cuda.memory import DevicePool
from convdrop._core.dtypes import DType

_loading = threading.Lock()


def grid_starts(blocks: int, limit: int) -> range:
    """The first block of each launch."""
    return range(0, blocks, limit)


class Queue:
    def __init__(self, index: int) -> None:
        self.context = Context(index)
        self.pool = DevicePool(self.context)
        self.budget = Budget()
        self._modules: dict[tuple[str, str], Any] = {}
        self._kernels: dict[tuple[str, str, DType], Any] = {}
        driver.keep_for_good(self._modules)

    def run(self, launch: Launch, dtype: DType, changing: bytes) -> None:
        parameters, limit = changing + launch.fixed, self.budget.grid
        with self.context:
            kernel = self._kernels.get((launch.module, launch.kernel, dtype)) or self._load(
                launch, dtype, len(parameters)
            )
            for first in grid_starts(launch.blocks, limit):
                kernel.prepared_call((min(launch.blocks - first, limit), 1), (launch.threads, 1, 1), first, parameters)

    def _load(self, launch: Launch, dtype: DType, size: int) -> Any:
        key = launch.module, source.TYPES[f"{dtype.kind}{dtype.itemsize}"]
        with _loading:
            if key not in self._modules:
                self._modules[key] = compiler.load(*key, self.context.architecture)
        kernel = self._modules[key].get_function(launch.kernel).prepare(["q", f"{size}s"])
        self._kernels[launch.module, launch.kernel, dtype] = kernel
        return kernel
