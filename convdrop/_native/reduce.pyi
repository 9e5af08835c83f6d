from collections.abc import Sequence

from convdrop._backend.protocol import Operand

def sum(term: str, out: Operand, shape: tuple[int, ...], operands: Sequence[Operand]) -> None: ...
