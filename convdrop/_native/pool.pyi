from collections.abc import Sequence

from convdrop._backend.protocol import Operand, PoolMode
from convdrop._core.windows import Span
from convdrop._native.step import Step

class PoolStep(Step):
    def __init__(
        self, mode: PoolMode, out: Operand, x: Operand, marks: Operand | None, spans: Sequence[Span]
    ) -> None: ...
