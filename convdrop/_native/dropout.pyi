from convdrop._backend.protocol import Draw, Mask, Operand
from convdrop._native.step import Step

class DropoutStep(Step):
    def __init__(self, out: Operand, x: Operand, mask: Mask) -> None: ...

class DrawStep(Step):
    def __init__(self, out: Operand, draw: Draw, normal: bool) -> None: ...
