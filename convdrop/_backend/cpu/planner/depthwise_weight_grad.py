"""The weight gradient of depthwise layers and small square groups, on kernels/conv/depthwise_nhwc_weight_grad.h.

That kernel reads channels-last memory in place. For planes, kernels/conv/depthwise_nchw_weight_grad.h transposes
a strip of rows at a time into *rings* that stay in L1. Tasks, chunks and merges are those of the micro-kernel's
weight gradient.
"""

from convdrop._backend.cpu.planner.depthwise import flat_channel_strides, has_nhwc_shape
from convdrop._backend.cpu.planner.igemm.layouts import Block
from convdrop._backend.cpu.planner.igemm.micro_kernel import NO_SKIPS, Skips
from convdrop._backend.cpu.planner.igemm.weight_grad import GroupLanesWeightGrad
from convdrop._backend.cpu.planner.igemm.weight_grad_blocks import channel_pairs
from convdrop._backend.cpu.planner.igemm.weight_grad_model import DepthwiseLayout
from convdrop._backend.cpu.planner.plans import PREFERRED
from convdrop._backend.cpu.planner.problem import ChannelStrides, Problem
from convdrop._backend.cpu.planner.sizes import even_block, whole_lines
from convdrop._core.counts import ceil_div


def _suits_rings(problem: Problem) -> bool:
    height, width, tuning = problem.height, problem.width, problem.tuning
    dense_rows = width.source_size * problem.itemsize, width.size * problem.itemsize
    takes_nine_sums = height.taps == width.taps == 3 and problem.in_channels == 1 and width.padding <= 1
    return (
        problem.has_dense_rows()
        and (height.strides.source, height.strides.output) == dense_rows
        and height.dilation == 1
        # NineSums pads a row with one zero at most. The geometries of _ops/long_chains.py can have more after it.
        and not (takes_nine_sums and width.padding_after() > 1)
        and problem.vector * problem.row_bytes() * height.taps <= tuning.ring_bytes
        and (width.taps == 3 or width.size <= tuning.ring_large_kernel_width)
        # On groups of several channels the micro-kernel is faster, unless the vectors are wide.
        and (problem.out_channels == 1 or problem.wide_vectors)
    )


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


class DepthwiseWeightGrad(GroupLanesWeightGrad):
    """The lanes span all the output channels, so its own problem counts each of them as a group."""

    name = "depthwise_weight_grad"

    def __init__(self, problem: Problem) -> None:
        flat, weight = flat_channel_strides(problem), problem.weight_strides
        assert flat is not None
        strides = ChannelStrides(flat[0], 0, flat[1], 0, weight.out_channel, 0, weight.in_channel)
        groups = problem.groups * problem.out_channels
        super().__init__(problem.rewritten(problem.axes, groups, problem.in_channels, 1, strides))
        self.uses_rings = not self.problem.has_dense_groups()
        if self.uses_rings:
            elements = groups * (problem.positions + problem.window_entries(problem.sizes))
            self.cycles += elements * problem.itemsize * problem.tuning.transpose_byte_cycles

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        if not (
            has_nhwc_shape(problem)
            and problem.width.stride <= 2
            and 2 * problem.out_channels <= problem.vector
            and problem.groups * problem.out_channels % problem.vector == 0
            and problem.weight_strides.group == problem.out_channels * problem.weight_strides.out_channel
        ):
            return False
        flat = flat_channel_strides(problem)
        return flat == (problem.itemsize, problem.itemsize) or (flat is not None and _suits_rings(problem))

    def cost(self) -> float:
        return PREFERRED

    def choose_source(self) -> tuple[Skips, bool]:
        return NO_SKIPS, True

    def can_read_gradient_in_place(self) -> bool:
        return True

    def choose_block(self, workers: int) -> Block:
        problem, tuning = self.problem, self.tuning
        if self.uses_rings:
            # Nothing is packed by the box, so its size only says how much is prefetched at a time.
            position_bytes = problem.vector_bytes * (1 + problem.height.stride * problem.width.stride)
            box = problem.box_of(max(1, tuning.sums_block_bytes // position_bytes))
            return Block(box, problem.vector, problem.in_channels, 1)
        vectors = max(1, channel_pairs(self, workers) // problem.in_channels)
        most = min(vectors * problem.vector, tuning.nhwc_weight_grad_channels)
        return Block(list(problem.sizes), even_block(problem.groups, most, problem.vector), problem.in_channels, 1)

    def kernel_name(self) -> str:
        return "depthwise_planar_weight_grad" if self.uses_rings else "depthwise_nhwc_weight_grad"

    def count_steps(self) -> float:
        # With rings, each vector that is multiplied counts as a step.
        return self.units * self.problem.positions * self.points if self.uses_rings else super().count_steps()

    def wants_prefetch(self) -> bool:
        return self.uses_rings and super().wants_prefetch()  # the channels-last kernel prefetches by itself

    def depthwise_layout(self, tap_bytes: int) -> tuple[DepthwiseLayout, int]:
        problem, width = self.problem, self.problem.width
        depthwise, _ = super().depthwise_layout(tap_bytes)
        depthwise["group"] = problem.in_channels
        if not self.uses_rings:
            return depthwise, 0
        source_strip = _power_of_two_from(ceil_div(self.tuning.ring_strip_positions, width.source_size))
        gradient_strip = _power_of_two_from(ceil_div(self.tuning.ring_strip_positions, width.size))
        # The kernel's rows must fit, wherever they lie in the strips.
        ring_rows = _power_of_two_from(problem.height.taps + source_strip - 1)
        zero_row = whole_lines(problem.row_bytes() * problem.vector)
        depthwise.update({"zero_row": zero_row, "ring_rows": ring_rows, "strips": (source_strip, gradient_strip)})
        ring_positions = ring_rows * width.source_size + gradient_strip * width.size
        return depthwise, zero_row + ring_positions * problem.vector_bytes
