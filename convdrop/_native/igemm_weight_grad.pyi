from convdrop._backend.cpu.planner import KernelCall

CHUNK: int
TREE_HEADER_BYTES: int

def bookkeeping_bytes(points: int, runs: int) -> int: ...

class Runner:
    def __init__(self, call: KernelCall) -> None: ...
    def run(self, out: int, source: int, gradient: int) -> bool: ...
