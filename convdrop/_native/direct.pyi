from convdrop._backend.cpu.planner import KernelCall
from convdrop._native import conv_step

MAX_OUT_CHANNELS: int

class Runner(conv_step.Runner):
    def __init__(self, call: KernelCall) -> None: ...
