"""Plans gpu/ops/softmax.cu."""

from collections.abc import Sequence

from convdrop._backend.cuda.ops import rows
from convdrop._backend.cuda.plan import DeviceOperand, Plan, address_or_null


def softmax(
    plan: Plan,
    out: DeviceOperand,
    x: DeviceOperand,
    axis: int,
    logarithm: bool,
    parts: Sequence[DeviceOperand | None] = (None, None),
) -> bool:
    if not rows.suits_shape(x.shape, [axis]):
        return False
    powers, totals = parts
    rows.add(plan, "softmax", (logarithm, address_or_null(powers)), x, (out, totals), [axis], x.shape[axis])
    return True
