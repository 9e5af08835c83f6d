from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._core.dtypes import DType

def apply(name: str, dtype: DType, out: Operand, operands: Sequence[Operand | float]) -> None: ...
