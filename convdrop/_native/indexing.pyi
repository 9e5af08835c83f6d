from convdrop._backend.protocol import Operand
from convdrop._native.step import Step

class GatherStep(Step):
    def __init__(self, out: Operand, source: Operand, offsets: Operand) -> None: ...

class ScatterStep(Step):
    def __init__(self, target: Operand, values: Operand, offsets: Operand, add: bool) -> None: ...
