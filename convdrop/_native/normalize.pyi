from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

def forward(
    out: Operand,
    x: Operand,
    moments: Sequence[Operand],
    affine: Sequence[Operand | None],
    eps: float,
    measures: bool,
) -> Step | None: ...
def backward(
    gradients: Sequence[Operand | None],
    cotangent: Operand,
    x: Operand,
    moments: Sequence[Operand],
    weight: Operand | None,
    eps: float,
) -> Step | None: ...
