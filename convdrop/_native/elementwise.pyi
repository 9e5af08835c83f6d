from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._core.dtypes import DType
from convdrop._native.step import Step

class ElementwiseStep(Step):
    def __init__(self, name: str, dtype: DType, out: Operand, operands: Sequence[Operand | float]) -> None: ...
