from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

def prepare(out: Operand, x: Operand, axis: int, logarithm: bool) -> Step | None: ...
