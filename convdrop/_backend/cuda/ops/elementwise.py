"""Plans the general kernel of gpu/ops/elementwise.cu, which takes any dtype, rank and size."""

from collections.abc import Sequence

from convdrop._backend.cuda.common.strided import loops_in_memory_order, nest, quad_axis, volume
from convdrop._backend.cuda.constants import constant, operator_numbers
from convdrop._backend.cuda.launch import over_threads
from convdrop._backend.cuda.plan import DeviceOperand, Field, Number, Plan, as_real
from convdrop._core.counts import ceil_div
from convdrop._core.dtypes import DType

_MOST_OPERANDS = constant("elementwise.h", "kMaxOperands")
_NUMBER, _ELEMENTS, _FLAGS = range(3)  # `OperandKind`


def general(plan: Plan, name: str, dtype: DType, out: DeviceOperand, operands: Sequence[DeviceOperand | float]) -> None:
    strides, kinds, fields = [out.strides], [], list[Field]()
    for operand in (*operands, *[0] * (_MOST_OPERANDS - len(operands))):
        if isinstance(operand, DeviceOperand):
            strides.append(operand.strides_over(out.shape))
            kinds.append(_ELEMENTS if operand.dtype.itemsize == dtype.itemsize else _FLAGS)
            fields.append(operand.address)
        else:
            strides.append((0,) * len(out.shape))
            kinds.append(_NUMBER)
            fields.append(as_real(operand) if dtype.kind == "f" else int(operand))
            # A run passes its floats as doubles, so one that becomes an integer here is baked in.
            plan.is_reusable &= dtype.kind == "f" or not isinstance(operand, Number)
    inner, *loops = loops_in_memory_order(out.shape, strides)
    fixed = operator_numbers()[name], out.dtype.itemsize, *kinds, *quad_axis(inner), *nest(loops, len(strides))
    threads = ceil_div(inner.size, 4) * volume(loops)
    plan.add(over_threads("ops/elementwise", "elementwise", threads, *fixed), dtype, out.address, *fields)
