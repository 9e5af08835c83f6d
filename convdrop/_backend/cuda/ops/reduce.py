"""Plans gpu/ops/reduce.cu."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convdrop._backend.cuda.common import pairwise
from convdrop._backend.cuda.common.strided import divisors, loops_over, nest, reduction_axes, volume
from convdrop._backend.cuda.constants import SUM_CHUNK, SUM_LANES, constant
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.ops import moments
from convdrop._backend.cuda.plan import DeviceOperand, Plan, Pointer
from convdrop._core.counts import ceil_div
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


class ChunkSums(NamedTuple):
    """The launch that sums each chunk of each result. Its operands follow its targets among the parameters."""

    launch: Launch
    operands: list[Pointer]
    chunks: int
    results: int


def chunk_sums(kernel: str, out: DeviceOperand, shape: Shape, operands: Sequence[DeviceOperand]) -> ChunkSums:
    """The results are in the order of the memory of `out`."""
    operands = [*operands, *[operands[0]] * (_TERM_OPERANDS - len(operands))]
    strides = [each.strides_over(shape) for each in operands]
    kept, reduced = (loops_over(shape, strides, axes) for axes in reduction_axes(out.shape, out.strides))
    chunks, results = ceil_div(volume(reduced), SUM_CHUNK), volume(kept)
    along_results = results > 1 and abs(kept[0].strides[0]) < abs(reduced[0].strides[0])
    nests = *nest(kept, _TERM_OPERANDS), *nest(reduced, _TERM_OPERANDS)
    sums = chunks * results
    launch = over_threads("ops/reduce", kernel, sums * SUM_LANES, sums, along_results, *divisors(results), *nests)
    return ChunkSums(launch, [each.address for each in operands], chunks, results)


def add_up(plan: Plan, term: str, out: DeviceOperand, shape: Shape, operands: Sequence[DeviceOperand]) -> None:
    launch, addresses, chunks, results = chunk_sums(f"sum_{term}", out, shape, operands)
    partials = out.address if chunks == 1 else plan.scratch(chunks * results * out.dtype.itemsize)
    plan.add(launch, out.dtype, partials, *addresses)
    if chunks > 1:
        pairwise.merge(plan, out.dtype, out.address, partials, chunks, results)
