from collections.abc import Sequence

from convdrop._backend.protocol import Operand

def forward(
    out: Operand,
    x: Operand,
    moments: Sequence[Operand],
    affine: Sequence[Operand | None],
    eps: float,
    measures: bool,
) -> bool: ...
def backward(
    gradients: Sequence[Operand | None],
    cotangent: Operand,
    x: Operand,
    moments: Sequence[Operand],
    weight: Operand | None,
    eps: float,
) -> bool: ...
