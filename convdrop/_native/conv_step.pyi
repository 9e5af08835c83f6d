from collections.abc import Callable, Sequence

from convdrop._backend.cpu.planner import KernelCall
from convdrop._native.finish import Finisher
from convdrop._native.step import Step

class Runner:
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def packed_bytes(self) -> int: ...
    def pack_into(self, packed: int, weight: int, bias: int, bias_stride: int) -> None: ...
    def unpack_from(self, packed: int, weight: int) -> None: ...

class ConvStep(Step):
    def __init__(
        self,
        calls: Sequence[KernelCall],
        bias_stride: int | None,
        is_packed: bool,
        finisher: Finisher | None,
        arrays: int,
        fallback: Callable[[], Step] | None,
    ) -> None: ...

def all_finite(address: int, size: int, itemsize: int) -> bool: ...
