"""Plans gpu/ops/reduce.cu."""

from collections.abc import Sequence
from typing import Any

from convdrop._backend.cuda.common import pairwise
from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import divisors, loops_over, nest, reduction_axes, volume
from convdrop._backend.cuda.constants import SUM_CHUNK, SUM_LANES, constant
from convdrop._backend.cuda.launch import over_threads
from convdrop._backend.cuda.ops import moments
from convdrop._backend.cuda.plan import DeviceOperand, Plan
from convdrop._core.layout import Shape

_TERM_OPERANDS = constant("ops/reduce.cu", "kTermOperands")


def sum_term(plan: Plan, term: str, out: DeviceOperand, shape: Shape, operands: Sequence[Any]) -> None:
    """The term says what its operands are: see `Backend.sum`."""
    if term in moments.RESCALINGS:
        moments.rescale(plan, term, out, shape, *operands)
    elif term == "mean":
        add_up(plan, "copy", out, shape, operands)
        moments.take_means(plan, out, shape, *operands)
    else:
        add_up(plan, term, out, shape, operands)


def add_up(plan: Plan, term: str, out: DeviceOperand, shape: Shape, operands: Sequence[DeviceOperand]) -> None:
    operands = [*operands, *[operands[0]] * (_TERM_OPERANDS - len(operands))]
    strides = [each.strides_over(shape) for each in operands]
    kept, reduced = (loops_over(shape, strides, axes) for axes in reduction_axes(out.shape, out.strides))
    chunks, results = ceil_div(volume(reduced), SUM_CHUNK), volume(kept)
    along_results = results > 1 and abs(kept[0].strides[0]) < abs(reduced[0].strides[0])
    nests = *nest(kept, _TERM_OPERANDS), *nest(reduced, _TERM_OPERANDS)
    sums = chunks * results
    launch = over_threads(
        "ops/reduce", f"sum_{term}", sums * SUM_LANES, sums, along_results, *divisors(results), *nests
    )
    partials = out.address if chunks == 1 else plan.scratch(sums * out.dtype.itemsize)
    plan.add(launch, out.dtype, partials, *[each.address for each in operands])
    if chunks > 1:
        pairwise.merge(plan, out.dtype, out.address, partials, chunks, results)
