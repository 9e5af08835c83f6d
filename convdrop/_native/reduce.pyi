from collections.abc import Sequence

from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

def prepare(term: str, out: Operand, shape: tuple[int, ...], operands: Sequence[Operand]) -> Step: ...
