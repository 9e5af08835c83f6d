"""Plans gpu/ops/extreme.cu."""

from convdrop._backend.cuda.ops import rows
from convdrop._backend.cuda.plan import DeviceOperand, Plan


def extreme(plan: Plan, largest: bool, out: DeviceOperand, x: DeviceOperand) -> bool:
    axes = [axis for axis, size in enumerate(x.shape) if size != out.shape[axis]]
    if x.dtype.kind != "f" or not rows.suits_shape(x.shape, axes):
        return False
    rows.add(plan, "extreme", [largest], x, [out], axes, longest_sum=0)
    return True
