from convdrop._backend.cpu.planner import KernelCall

MAX_GROUP: int

class Runner:
    def __init__(self, call: KernelCall) -> None: ...
    def run(self, out: int, source: int, weight: int, bias: int = ..., bias_stride: int = ...) -> bool: ...
