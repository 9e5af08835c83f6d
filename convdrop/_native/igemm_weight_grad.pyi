from convdrop._backend.cpu.planner import KernelCall
from convdrop._native import conv_step

CHUNK: int
TREE_HEADER_BYTES: int

def bookkeeping_bytes(points: int, runs: int) -> int: ...

class Runner(conv_step.Runner):
    def __init__(self, call: KernelCall) -> None: ...
