from collections.abc import Sequence

from convdrop._backend.protocol import Operand

KINDS: dict[str, int]

def rescale(term: str, out: Operand, shape: tuple[int, ...], operands: Sequence[Operand | float]) -> None: ...
