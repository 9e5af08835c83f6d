from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

KINDS: dict[str, int]

class RescaleStep(Step):
    def __init__(
        self, term: str, out: Operand, shape: tuple[int, ...], operands: Sequence[Operand | float]
    ) -> None: ...
