"""How the weight gradient would run on the micro-kernel, and what that would cost."""

from typing import TypedDict

from convdrop._backend.cpu.planner.igemm.layouts import Block, WindowOrder
from convdrop._backend.cpu.planner.igemm.micro_kernel import NO_SKIPS, MicroKernelStrategy, Skips
from convdrop._backend.cpu.planner.problem import Problem, WeightStrides
from convdrop._backend.cpu.planner.sizes import spread
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import igemm_weight_grad


class DepthwiseLayout(TypedDict):
    """The struct of pyx/conv/depthwise/depthwise_weight_grad.pxd."""

    group: int
    zero_row: int
    ring_rows: int
    strips: tuple[int, int]
    tap: int


class WeightGradModel(MicroKernelStrategy):
    """What the lanes of weight_grad.py share. Each kind says how it reads its operands, and how its sums lie."""

    order: WindowOrder  # if the source is packed

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.chunks = ceil_div(problem.positions, igemm_weight_grad.CHUNK)
        self.points = self.count_points()
        self.skips, self.source_in_place = self.choose_source()
        self.unskipped = self.unskipped_share(self.skips)
        self.transposes = self.can_transpose()
        width, step = self.choose_width(self.points, 1 if self.transposes else None)
        self.tile = self.tile_of(width, self.points)
        self.gradient_in_place = self.transposes or self.can_read_gradient_in_place()
        stores = self.tuning.sums_store_cycles * self.points * self.columns
        self.cycles = self.units * (step * problem.positions * self.unskipped + stores)
        if self.lanes == Lanes.POINTS:
            self.cycles *= self.tuning.point_lanes_penalty
        self.add_copies()

    # What depends on the lanes.

    def count_points(self) -> int:
        return self.problem.taps * self.problem.in_channels

    def choose_source(self) -> tuple[Skips, bool]:
        """The axes that skip their padding, and whether the source is read in place."""
        return NO_SKIPS, False

    def can_transpose(self) -> bool:
        """Whether kernels/conv/transposed.h should read a planar gradient in place, and transpose it in registers."""
        return False

    def can_read_gradient_in_place(self) -> bool:
        problem, strides = self.problem, self.problem.output_strides
        return strides.channel == problem.itemsize and strides.column > 0 and problem.out_channels % self.out_lanes == 0

    def transposed_channels(self) -> tuple[int, int]:
        """The sides along channels of the transposes that pack the source and the gradient."""
        return self.problem.in_channels, min(self.problem.out_channels, self.tile.width * self.out_lanes)

    def sums_layout(self, block: Block) -> tuple[WeightStrides, int]:
        """The strides and the bytes of one block's sums."""
        problem, itemsize = self.problem, self.problem.itemsize
        groups = round_up(block.groups, self.group_lanes) if self.lanes == Lanes.GROUPS else 1
        tap = spread(round_up(block.out_channels, self.out_lanes) * groups * itemsize)
        row, channel = problem.width.taps * tap, problem.taps * tap
        plane, size = problem.height.taps * row, block.in_channels * channel
        if self.lanes == Lanes.GROUPS:
            return WeightStrides(plane, row, tap, channel, group=itemsize, out_channel=groups * itemsize), size
        return WeightStrides(plane, row, tap, channel, group=size, out_channel=itemsize), block.groups * size

    # The cost.

    def add_copies(self) -> None:
        problem = self.problem
        source_side, gradient_side = self.transposed_channels()
        if not self.source_in_place:
            each = self.copy_cycles(problem.planar_source, self.order == "positions", source_side)
            self.cycles += problem.groups * problem.in_channels * problem.window_entries(problem.sizes) * each
        if not self.gradient_in_place:
            each = self.copy_cycles(problem.planar_output, False, gradient_side)
            self.cycles += problem.groups * problem.out_channels * problem.positions * each

    # What the call asks.

    def kernel_name(self) -> str:
        return "igemm_transposing_weight_grad" if self.transposes else "igemm_weight_grad"

    def count_steps(self) -> float:
        tiles = self.units * ceil_div(self.points, self.tile.height) * ceil_div(self.columns, self.tile.width)
        return tiles * self.problem.positions * self.unskipped

    def takes_adjacent_taps(self) -> bool:
        """At a large stride, each step of a tile of planar channels would take a new cache line from every one."""
        problem, width = self.problem, self.problem.width
        is_sparse = min(width.stride, width.taps) >= self.tuning.adjacent_taps_stride
        return self.lanes == Lanes.CHANNELS and problem.planar_source and is_sparse and not self.skips[-1]

    def wants_prefetch(self) -> bool:
        is_hurried = self.lanes == Lanes.CHANNELS and self.tile.width == 1  # the narrowest tile has no load to spare
        return not (is_hurried or self.is_cached(self.problem.taps * self.problem.in_channels))

    def depthwise_layout(self, tap_bytes: int) -> tuple[DepthwiseLayout, int]:
        """What the depthwise kernels need, and the bytes that they take in place of a window."""
        return {"group": 0, "zero_row": 0, "ring_rows": 0, "strips": (0, 0), "tap": tap_bytes}, 0
