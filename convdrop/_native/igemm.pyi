from convdrop._backend.cpu.planner import KernelCall

CHANNEL_LANES: int
POINT_LANES: int
GROUP_LANES: int
MASKED_LANES: int
PREFETCH_PIECE_BYTES: int
POINT_BYTES: int
MASK_BYTES: int

def bookkeeping_bytes(points: int, runs: int, masks: int) -> int: ...

class Runner:
    def __init__(self, call: KernelCall) -> None: ...
    def run(self, out: int, source: int, weight: int, bias: int = ..., bias_stride: int = ...) -> bool: ...
