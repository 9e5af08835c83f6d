"""The weight gradient on the micro-kernel, as pyx/conv/igemm/igemm_weight_grad.pyx runs it.

The points are taps and input channels, the reduction is over positions, and the panels hold the output's gradient.
"""

from convdrop._backend.cpu.planner.igemm import weight_grad_blocks
from convdrop._backend.cpu.planner.igemm.layouts import Block
from convdrop._backend.cpu.planner.igemm.micro_kernel import NO_SKIPS, Skips
from convdrop._backend.cpu.planner.igemm.weight_grad_call import kernel_call
from convdrop._backend.cpu.planner.igemm.weight_grad_model import WeightGradModel
from convdrop._backend.cpu.planner.plans import KernelCall
from convdrop._backend.cpu.planner.problem import WeightStrides
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up


class IgemmWeightGrad(WeightGradModel):
    def choose_block(self, workers: int) -> Block:
        return weight_grad_blocks.choose_block(self, workers)

    def plan(self) -> tuple[KernelCall, ...]:
        problem, workers = self.problem, self.count_workers()
        block = self.choose_block(workers)
        if problem.machine.has_many_threads and problem.groups == 1:
            block = weight_grad_blocks.evened(self, block, workers)
        return (kernel_call(self, block, workers),)


class ChannelLanesWeightGrad(IgemmWeightGrad):
    """For most layers."""

    name, lanes, order = "igemm_weight_grad_channel_lanes", Lanes.CHANNELS, "positions"

    def keeps_up_unpacked(self) -> bool:
        """Whether the tile does enough with the new cache lines that each step takes from channels-last memory.

        One of narrow vectors does not. A slow L2 makes packing pay for wide vectors too, once each value is used often.
        """
        problem, tuning = self.problem, self.tuning
        is_wide = max(problem.in_channels, problem.out_channels) >= tuning.reused_pointwise_channels
        is_reused = problem.in_channels >= tuning.reused_channels and (problem.taps > 1 or is_wide)
        return problem.wide_vectors and not (tuning.slow_l2 and is_reused)

    def choose_source(self) -> tuple[Skips, bool]:
        problem, tuning, strides = self.problem, self.tuning, self.problem.source_strides
        has_dense_rows = strides.column == problem.itemsize and problem.width.size >= tuning.short_run
        readable = has_dense_rows or (strides.channel == problem.itemsize and self.keeps_up_unpacked())
        work = tuning.skip_weight_grad_taps * problem.in_channels * problem.out_channels
        skips = NO_SKIPS
        # The runner finds an Inf or a NaN of the gradient in the sums, so each element must meet some tap.
        if (
            problem.may_skip
            and work >= tuning.skip_work
            and all(axis.ends_meet_the_source() and axis.dilation <= axis.source_size for axis in problem.axes)
        ):
            skips = self.choose_skips(worth_it=True, to_read_in_place=readable)
        return skips, readable and not self.reads_padding(skips)

    def can_transpose(self) -> bool:
        problem, strides = self.problem, self.problem.output_strides
        return (
            problem.vector > 1
            and problem.out_channels % problem.vector == 0
            and self.points <= self.tuning.transposing_points
            and strides.column == problem.itemsize
            and problem.width.size >= problem.vector // 2
            and strides.channel % self.tuning.aliasing_plane_bytes != 0
        )

    def can_read_gradient_in_place(self) -> bool:
        has_few_tiles = self.points <= self.tuning.unpacked_gradient_tiles * self.tile.height
        return super().can_read_gradient_in_place() and (has_few_tiles or self.keeps_up_unpacked())


class PointLanesWeightGrad(IgemmWeightGrad):
    """For few output channels. A vector spans input channels, and the taps of a row too if it `joins_taps`."""

    name, lanes, order = "igemm_weight_grad_point_lanes", Lanes.POINTS, "channels"

    def joins_taps(self) -> bool:
        width = self.problem.width
        is_dense = width.dilation == 1 and width.taps >= width.stride
        return is_dense and self.problem.in_channels < self.tuning.joined_taps_channels

    def count_points(self) -> int:
        problem = self.problem
        joined = problem.width.taps if self.joins_taps() else 1
        return problem.taps // joined * ceil_div(joined * problem.in_channels, problem.vector)

    def sums_layout(self, block: Block) -> tuple[WeightStrides, int]:
        problem, itemsize = self.problem, self.problem.itemsize
        tap = round_up(block.in_channels, 1 if self.joins_taps() else problem.vector) * itemsize
        row = round_up(problem.width.taps * tap, problem.vector_bytes)
        if block.in_channels < problem.in_channels:
            row += problem.vector_bytes  # in a ragged last block, a vector may start in mid-vector and overhang
        plane = problem.height.taps * row
        out_channel = problem.axes[1].taps * plane
        group = block.out_channels * out_channel
        return WeightStrides(plane, row, tap, itemsize, group, out_channel), block.groups * group


class GroupLanesWeightGrad(IgemmWeightGrad):
    """For depthwise layers and small groups."""

    name, lanes, order = "igemm_weight_grad_group_lanes", Lanes.GROUPS, "one vector of groups"

    def can_read_gradient_in_place(self) -> bool:
        problem, strides = self.problem, self.problem.output_strides
        is_dense = strides.group == problem.itemsize and strides.column > 0
        return is_dense and problem.groups % problem.vector == 0 and problem.out_channels == 1

    def transposed_channels(self) -> tuple[int, int]:
        problem = self.problem

        def side(channels: int, planar: bool) -> int:
            return problem.groups if planar or channels == 1 else min(problem.groups, channels)

        return side(problem.in_channels, problem.planar_source), side(problem.out_channels, problem.planar_output)


STRATEGIES: tuple[type[IgemmWeightGrad], ...] = ChannelLanesWeightGrad, PointLanesWeightGrad, GroupLanesWeightGrad
