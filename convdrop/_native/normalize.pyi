from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

def batch_norm(
    out: Operand,
    x: Operand,
    moments: Sequence[Operand],
    affine: Sequence[Operand | None],
    eps: float,
    measures: bool,
) -> Step | None: ...
def batch_norm_backward(
    gradients: Sequence[Operand | None],
    cotangent: Operand,
    x: Operand,
    moments: Sequence[Operand],
    weight: Operand | None,
    eps: float,
) -> Step | None: ...
def normalize_backward(
    gradients: Sequence[Operand | None], cotangent: Operand, x: Operand, mean: Operand, scale: Operand
) -> Step | None: ...
def group_norm(
    out: Operand, x: Operand, moments: Sequence[Operand], affine: Sequence[Operand | None], eps: float
) -> Step | None: ...
def group_norm_backward(
    gradients: Sequence[Operand | None],
    cotangent: Operand,
    x: Operand,
    moments: Sequence[Operand],
    weight: Operand | None,
    is_affine: bool,
    eps: float,
) -> Step | None: ...
def layer_norm_backward(
    gradients: Sequence[Operand | None], cotangent: Operand, x: Operand, weight: Operand | None, eps: float
) -> Step | None: ...
