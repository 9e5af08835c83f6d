from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

def extreme(largest: bool, out: Operand, x: Operand) -> Step | None: ...
