"""The forward pass and the input gradient on the micro-kernel, as pyx/conv/igemm/igemm.pyx runs them.

The points are output positions, the reduction is over taps and channels, and the panels hold the weights.
"""

from collections import Counter

from convdrop._backend.cpu.planner.igemm import forward_blocks
from convdrop._backend.cpu.planner.igemm.forward_call import kernel_call
from convdrop._backend.cpu.planner.igemm.forward_model import ForwardModel
from convdrop._backend.cpu.planner.igemm.layouts import Block, WindowOrder
from convdrop._backend.cpu.planner.igemm.micro_kernel import NO_SKIPS, Skips
from convdrop._backend.cpu.planner.plans import KernelCall
from convdrop._backend.cpu.planner.problem import ActivationStrides
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up


class Igemm(ForwardModel):
    def choose_block(self, workers: int) -> Block:
        return forward_blocks.choose_block(self, workers)

    def plan(self) -> tuple[KernelCall, ...]:
        problem, workers = self.problem, self.count_workers()
        block = self.choose_block(workers)
        if self.lanes == Lanes.POINTS and problem.machine.has_few_registers:
            # A box may be only a few vectors, whose last tile then counts.
            width, _ = self.choose_width(ceil_div(self.points, problem.count_boxes(block.box) * self.phases))
            if width != self.width:
                self.width = width
                block = self.choose_block(workers)
        if problem.machine.has_many_threads and not self.streams:
            block = forward_blocks.evened(self, block, workers)
        return (kernel_call(self, block, workers),)


class ChannelLanes(Igemm):
    """For most layers."""

    name, lanes = "igemm_channel_lanes", Lanes.CHANNELS

    def lanes_are_dense_in(self, strides: ActivationStrides) -> bool:
        return strides.channel == self.problem.itemsize

    def can_store_in_place(self) -> bool:
        return super().can_store_in_place() and self.problem.out_channels % self.problem.vector == 0

    def widest_tile(self) -> int:
        """One panel should stay in L2, which holds about two windows."""
        return max(2, 2 * self.tuning.window_bytes // self.weight_bytes(self.out_lanes))

    def transposed_channels(self, channels: int, planar: bool) -> int:
        return channels

    def window_order(self) -> WindowOrder:
        return "channels"

    def step_cycles(self, width: int, points: int) -> float:
        """Of all the columns of a unit. A narrower last panel has the tiles' height too."""
        tiles = ceil_div(points, self.tile_height(width, points))
        panels, rest = divmod(self.columns, width)
        height = points / tiles
        return tiles * (panels * self.tile_cycles(height, width) + (self.tile_cycles(height, rest) if rest else 0))

    def weighs_classes(self) -> bool:
        """Whether to count what the classes of each set of skips cost. It has been timed only with few registers."""
        return self.problem.machine.has_few_registers

    def cycles_with(self, skips: Skips, block: Block) -> float:
        """Of a unit. Skipping saves taps and perhaps the window, but a class of few points waits for its FMAs."""
        problem, tuning = self.problem, self.tuning
        classes, taps_used = Counter({1: 1}), Counter({1: 1})  # by their points
        for axis, side, skip in zip(problem.axes, block.box, skips, strict=True):
            outer, outer_taps, classes, taps_used = classes, taps_used, Counter(), Counter()
            for (steps, taps), count in axis.spans(side, skip).items():
                for points in outer:
                    classes[points * steps] += outer[points] * count
                    taps_used[points * steps] += outer_taps[points] * count * taps
        cycles = problem.in_channels * sum([self.step_cycles(self.width, n) * taps for n, taps in taps_used.items()])
        cycles += classes.total() * ceil_div(problem.out_channels, block.out_channels) * tuning.class_cycles
        if not self.reads_in_place or self.reads_padding(skips):
            entries = problem.count_boxes(block.box) * problem.window_entries(block.box)
            cycles += entries * problem.in_channels * problem.itemsize * tuning.copy_byte_cycles
        return cycles

    def plan(self) -> tuple[KernelCall, ...]:
        problem = self.problem
        if self.weighs_classes() and any(self.skips) and all(axis.phases == 1 for axis in problem.axes):
            # The outer axes have the largest classes, so they are the last to give up skipping.
            block = self.choose_block(self.count_workers())
            fewer = [(*self.skips[:at], *NO_SKIPS[at:]) for at, skip in enumerate(self.skips) if skip]
            best, gain = min(fewer, key=lambda skips: self.cycles_with(skips, block)), self.tuning.fewer_skips_gain
            if self.cycles_with(best, block) * (1 if self.streams else gain) < self.cycles_with(self.skips, block):
                self.skips = best
            self.reads_in_place = self.reads_in_place and not self.reads_padding(self.skips)
            self.unskipped = self.unskipped_share(self.skips)
        return super().plan()


class PointLanes(Igemm):
    """For few output channels, or planar memory."""

    name, lanes = "igemm_point_lanes", Lanes.POINTS

    def run_on_row(self) -> int:
        """The lanes that one row takes if vectors run on into the next row of the window, which needs staging."""
        problem, height, width = self.problem, self.problem.height, self.problem.width
        two_rows_fit = 2 * width.size * problem.in_channels * problem.itemsize <= self.tuning.window_bytes
        if height.size > 1 and (two_rows_fit or not height.pointwise):
            return width.strips(width.size, deinterleave=True)[1]
        return round_up(width.steps, problem.vector)

    def can_store_in_place(self) -> bool:
        width, vector = self.problem.width, self.problem.vector
        if not (super().can_store_in_place() and width.phases == 1 and width.size >= vector):
            return False
        return round_up(width.size, vector) * self.depth <= self.run_on_row() * (self.depth + self.tuning.staging_steps)

    def count_points(self) -> int:
        problem, width = self.problem, self.problem.width
        row = round_up(width.steps, problem.vector)
        if not self.stores_in_place:
            row = min(row, self.run_on_row())
        return ceil_div(problem.positions // width.size * min(width.phases, width.size) * row, problem.vector)


class GroupLanes(Igemm):
    """For depthwise layers and small groups."""

    name, lanes = "igemm_group_lanes", Lanes.GROUPS

    def lanes_are_dense_in(self, strides: ActivationStrides) -> bool:
        return strides.group == self.problem.itemsize and self.problem.groups % self.problem.vector == 0

    def transposed_channels(self, channels: int, planar: bool) -> int:
        return self.problem.groups if planar or channels == 1 else min(self.problem.groups, channels)

    def window_order(self) -> WindowOrder:
        is_dense = not self.problem.planar_source and self.problem.in_channels == 1
        return "all groups" if is_dense else "one vector of groups"


class MaskedLanes(Igemm):
    """As PointLanes, but masks stand in for the padding, so that a planar source is read in place."""

    name, lanes = "igemm_masked_lanes", Lanes.MASKED

    def can_store_in_place(self) -> bool:
        return super().can_store_in_place() and self.problem.width.phases == 1

    def count_points(self) -> int:
        problem, height, width = self.problem, self.problem.height, self.problem.width
        rows_run_on = height.stride * height.strides.source == width.steps * problem.itemsize
        stretch = width.steps * (height.steps if rows_run_on else 1)
        return ceil_div(problem.positions * round_up(stretch, problem.vector) // stretch, problem.vector)


STRATEGIES: tuple[type[Igemm], ...] = ChannelLanes, PointLanes, GroupLanes, MaskedLanes
