from convdrop._backend.cpu.finish import FinishPlan
from convdrop._core.dtypes import DType

MOST_LINKS: int
MOST_ARRAYS: int

class Finisher:
    def __init__(self, plan: FinishPlan, out_channels: int, dtype: DType) -> None: ...
