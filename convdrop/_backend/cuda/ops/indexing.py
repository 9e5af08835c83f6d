"""Plans gpu/ops/indexing.cu."""

from math import prod

from convdrop._backend.cuda.common.strided import loops_in_memory_order, loops_over, nest
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.ops.sort import sort_rows
from convdrop._backend.cuda.plan import DeviceOperand, Plan
from convdrop._core.dtypes import int64
from convdrop._core.layout import Shape, Strides


def _launch(kernel: str, shape: Shape, strides: tuple[Strides, Strides, Strides]) -> Launch:
    # A gather may run in any order. A scatter's order decides which value stays, and how a sum rounds.
    loops = (
        loops_in_memory_order(shape, strides)
        if kernel == "gather"
        else loops_over(shape, strides, reversed(range(len(shape))))
    )
    return over_threads("ops/indexing", kernel, prod(shape), *nest(loops, 3))


def gather(plan: Plan, out: DeviceOperand, source: DeviceOperand, offsets: DeviceOperand) -> None:
    launch = _launch("gather", out.shape, (out.strides, source.strides, offsets.strides))
    plan.add(launch, out.dtype, out.address, source.address, offsets.address, 0, 0, 0)


def scatter(plan: Plan, target: DeviceOperand, values: DeviceOperand, offsets: DeviceOperand, add: bool) -> None:
    count, strides = prod(values.shape), (values.strides, target.strides, offsets.strides)
    targets, order = plan.scratch(int64.itemsize * count), plan.scratch(int64.itemsize * count)
    operands = values.address, target.address, offsets.address, targets, order, add
    plan.add(_launch("find_targets", values.shape, strides), target.dtype, *operands)
    sort_rows(plan, int64, order, targets, 1, count)
    plan.add(_launch("scatter", values.shape, strides), target.dtype, *operands)
