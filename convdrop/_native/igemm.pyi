from convdrop._backend.cpu.planner import KernelCall
from convdrop._native import conv_step

CHANNEL_LANES: int
POINT_LANES: int
GROUP_LANES: int
MASKED_LANES: int
PREFETCH_PIECE_BYTES: int
POINT_BYTES: int
MASK_BYTES: int
MAX_PACKED_WIDTH: int
MAX_WIDE_PACKED_POINTS: int

def bookkeeping_bytes(points: int, runs: int, masks: int) -> int: ...

class Runner(conv_step.Runner):
    def __init__(self, call: KernelCall) -> None: ...
