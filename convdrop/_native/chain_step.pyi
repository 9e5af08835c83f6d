from convdrop._backend.protocol import Chain, Operand
from convdrop._native.step import Step

class ChainStep(Step):
    def __init__(self, out: Operand, links: Chain) -> None: ...
