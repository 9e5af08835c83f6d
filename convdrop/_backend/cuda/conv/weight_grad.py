"""Chooses a kernel for the weight gradient, launches it on each chunk, and merges the chunks."""

from math import prod

from convdrop._backend.cuda.common import pairwise
from convdrop._backend.cuda.common.strided import ThreadLoop, loops_in_memory_order
from convdrop._backend.cuda.conv import depthwise_weight_grad, direct_weight_grad, igemm_weight_grad
from convdrop._backend.cuda.conv.chunks import WeightGradProblem
from convdrop._backend.cuda.conv.micro_kernel import NARROW_OUT_CHANNELS
from convdrop._backend.cuda.conv.problem import OperandStrides
from convdrop._backend.cuda.launch import Launch
from convdrop._backend.cuda.plan import DeviceOperand, Plan, Pointer
from convdrop._core.geometry import Geometry
from convdrop._core.layout import dense_strides

_FEWEST_TILED_CHANNELS = 3  # in a group: a tile pads them to 4


def _plan_chunk(
    problem: WeightGradProblem, itemsize: int, multiprocessors: int, forced: str | None
) -> tuple[Launch, int]:
    """The launch for one chunk, and the pitch of its sums."""
    if not igemm_weight_grad.fits(problem) or forced == "direct":
        return direct_weight_grad.plan(problem), problem.channels
    narrow = problem.channels < _FEWEST_TILED_CHANNELS or problem.out_channels <= NARROW_OUT_CHANNELS
    if forced == "depthwise" or (narrow and forced in (None, "general")):
        return depthwise_weight_grad.plan(problem, itemsize) or direct_weight_grad.plan(problem), problem.channels
    return igemm_weight_grad.plan(problem, itemsize, multiprocessors, forced), igemm_weight_grad.pitch_of(problem)


def weight_grad(plan: Plan, w: DeviceOperand, x: DeviceOperand, y: DeviceOperand, geometry: Geometry) -> None:
    problem = WeightGradProblem(geometry, OperandStrides(x.strides, w.strides, y.strides))
    launch, pitch = _plan_chunk(problem, x.dtype.itemsize, plan.multiprocessors, plan.budget.kernel)
    shape = (geometry.out_channels, pitch, *geometry.kernel)
    size, size_in_bytes = prod(shape), prod(shape) * x.dtype.itemsize

    def sum_chunks(chunks: range, target: Pointer, loops: tuple[ThreadLoop, ...] | None) -> None:
        """Chunks whose sums exceed the scratch are split where the merge's own tree is."""
        split = len(chunks) > max(2, plan.budget.scratch // size_in_bytes)
        count = 2 if split else len(chunks)
        with plan.borrowing_scratch():
            sums = plan.scratch(count * size_in_bytes)
            if split:
                half = 1 << ((len(chunks) - 1).bit_length() - 1)
                sum_chunks(chunks[:half], sums, None)
                sum_chunks(chunks[half:], sums + size_in_bytes, None)
            else:
                plan.add(
                    launch._replace(blocks=launch.blocks * count), x.dtype, sums, x.address, y.address, chunks.start
                )
            pairwise.merge(plan, x.dtype, target, sums, count, size, loops)

    strides = dense_strides(shape, (0, *range(2, len(shape)), 1))
    sum_chunks(
        range(problem.chunks), w.address, tuple(loops_in_memory_order(geometry.weight_shape, (w.strides, strides)))
    )
