"""The cost model of the micro-kernel, which the implicit GEMMs of all three primitives share.

A register tile is some *points*, which are rows of the im2col matrix, by some *columns* of output channels.
A *unit* is one group, or one vector of groups. One *step* adds one product to each sum of a tile.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import ClassVar, NamedTuple

from convdrop._backend.cpu.planner.igemm.layouts import Block, RegisterTile
from convdrop._backend.cpu.planner.plans import Strategy
from convdrop._backend.cpu.planner.problem import POSITION_AXES, Problem
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div
from convdrop._native import igemm

# Whether each axis leaves out the taps that read padding.
Skips = Sequence[bool]
NO_SKIPS: Skips = (False,) * POSITION_AXES
LANE_TRAITS = {
    Lanes.CHANNELS: "lanes over output channels",
    Lanes.POINTS: "lanes over points",
    Lanes.GROUPS: "lanes over groups",
    Lanes.MASKED: "masked lanes over points",
}


class PrefetchBudget(NamedTuple):
    """How a task prefetches the operands of the next."""

    pieces: int  # the most; 0 if it does not prefetch
    steps: int  # of a tile, over which they are spread
    longest_run: int | None  # prefetches are issued between runs


class MicroKernelStrategy(Strategy):
    """An implicit GEMM with one kind of lanes. A subclass's `__init__` sets `cycles`."""

    lanes: ClassVar[Lanes]
    cycles: float

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.tuning = problem.tuning
        self.over_points = self.lanes in (Lanes.POINTS, Lanes.MASKED)
        self.out_lanes = problem.vector if self.lanes == Lanes.CHANNELS else 1
        self.group_lanes = problem.vector if self.lanes == Lanes.GROUPS else 1
        self.columns = ceil_div(problem.out_channels, self.out_lanes)
        self.units = ceil_div(problem.groups, self.group_lanes)

    @classmethod
    def can_mask(cls, problem: Problem) -> bool:
        return False

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        forced = problem.tuning.forced_lanes
        if forced is not None:
            return cls.lanes == (Lanes.POINTS if forced == Lanes.MASKED and not cls.can_mask(problem) else forced)
        if cls.lanes == Lanes.MASKED:
            return cls.can_mask(problem)
        return cls.lanes != Lanes.GROUPS or problem.groups > 1

    def cost(self) -> float:
        return self.cycles

    def tile_height(self, width: int, points: int) -> int:
        most = self.problem.machine.tile_heights[width - 1]
        if self.lanes == Lanes.MASKED:
            return min(most, self.problem.machine.mask_registers)
        # Spilling the points' pointers only pays in the narrowest tile, or where one tile then takes all the points.
        return most if width == 1 or points <= most else min(most, self.tuning.pointer_registers)

    def tile_of(self, width: int, points: int) -> RegisterTile:
        return RegisterTile(self.lanes, self.tile_height(width, points), width, self.out_lanes, self.group_lanes)

    def tile_cycles(self, height: float, width: int) -> float:
        """Of one step. The operand that holds vectors streams from L2."""
        tuning = self.tuning
        if self.over_points:
            loads, streamed = height * tuning.point_vector_loads + width, height
        else:
            loads = height + width
            both_stream = self.lanes == Lanes.GROUPS and self.problem.in_channels > 1
            streamed = tuning.group_streaming * loads if both_stream else width
        latency: float = tuning.fma_latency
        if self.over_points and self.problem.machine.has_few_registers:
            latency += tuning.latency_slack
        step = max(height * width / tuning.fmas_per_cycle, loads / tuning.loads_per_cycle, latency)
        return step + loads / tuning.loads_per_stall + streamed / tuning.streamed_vectors_per_stall

    def width_penalty(self, width: int) -> float:
        return self.tuning.odd_width_penalty if self.lanes == Lanes.CHANNELS and width.bit_count() > 1 else 1

    def choose_width(self, points: int, widest: int | None = None) -> tuple[int, float]:
        """The best tile width, and the cycles of one step over all the points and columns of a unit."""
        columns, panel_cycles = self.columns, [0.0]  # by width
        best_width, best_cycles = 1, inf
        for width in range(1, min(columns, widest or columns, len(self.problem.machine.tile_heights)) + 1):
            tiles = ceil_div(points, self.tile_height(width, points))
            panel_cycles.append(tiles * self.tile_cycles(points / tiles, width))
            panels, rest = divmod(columns, width)
            cycles = (panels * panel_cycles[width] + panel_cycles[rest]) * self.width_penalty(width)
            if cycles < best_cycles:
                best_width, best_cycles = width, cycles
        return best_width, best_cycles

    def copy_cycles(self, from_planar: bool, to_planar: bool, channels: int, gap: int = 1) -> float:
        """For each element that is packed or unpacked. One side may hold only every `gap`-th element of a row."""
        problem, tuning, row = self.problem, self.tuning, self.problem.width.size
        if from_planar and to_planar and gap > 1:
            return tuning.every_second_cycles if gap == 2 and row >= tuning.long_run else tuning.scalar_gather_cycles
        if (from_planar and to_planar) or channels == 1:
            if row < tuning.long_run:
                return tuning.scalar_copy_cycles
            is_long = row >= 2 * problem.vector
            return (tuning.copy_byte_cycles if is_long else tuning.short_row_byte_cycles) * problem.itemsize
        if not from_planar and not to_planar:
            if channels >= tuning.long_run:
                return tuning.copy_byte_cycles * problem.itemsize
            return tuning.short_copy_cycles if channels >= tuning.short_run else tuning.scalar_copy_cycles
        side = min(row, channels)
        if side >= tuning.long_run:
            per_byte = tuning.wide_transpose_byte_cycles if problem.wide_vectors else tuning.transpose_byte_cycles
            return per_byte * problem.itemsize
        return tuning.short_transpose_cycles if side >= tuning.short_run else tuning.scalar_gather_cycles

    def choose_skips(self, worth_it: bool, to_read_in_place: bool) -> Skips:
        """However little it saves, skipping all the padding lets the kernel read the source in place."""
        axes, most_taps = self.problem.axes, self.tuning.most_skipping_taps
        if to_read_in_place and all(axis.taps <= most_taps for axis in axes if axis.pads):
            return [axis.pads for axis in axes]
        if not worth_it:
            return NO_SKIPS
        return [axis.pads and axis.taps <= most_taps and axis.padded_share() >= self.tuning.skip_share for axis in axes]

    def reads_padding(self, skips: Skips) -> bool:
        return any(axis.pads and not skip for axis, skip in zip(self.problem.axes, skips, strict=True))

    def unskipped_share(self, skips: Skips) -> float:
        share = 1.0
        for axis, skip in zip(self.problem.axes, skips, strict=True):
            if skip:
                share *= 1 - axis.padded_share()
        return share

    def count_workers(self) -> int:
        return self.problem.machine.workers_for(self.cycles, self.tuning.cycles_per_worker)

    def evenest(self, block: Block, others: Sequence[Block], span: Callable[[Block], float]) -> Block:
        """`block`, unless one of the others lets the busiest worker finish clearly sooner."""
        best = min(others, key=span)
        return best if span(best) * self.tuning.evening_gain < span(block) else block

    def streamed_positions(self) -> int:
        """The positions that a box should hold before its block takes more groups of channels-last memory."""
        problem, tuning = self.problem, self.tuning
        return min(problem.positions, tuning.streamed_rows * problem.width.size, tuning.streamed_positions)

    def is_cached(self, depth: float = 0) -> bool:
        """Whether the activations are so small that prefetching would cost more than it saves."""
        problem, tuning = self.problem, self.tuning
        size = problem.positions * problem.groups * (problem.in_channels + problem.out_channels) * problem.itemsize
        # With few registers, a kernel of several taps loses more to the prefetches than it would to L3.
        is_deep = depth >= tuning.deep_reduction and not (problem.machine.has_few_registers and problem.taps > 1)
        return size <= tuning.cached_bytes // (tuning.deep_cached_divisor if is_deep else 1)

    def plan_prefetch(self, wanted: bool, block: Block, all_steps: float, tasks: int) -> PrefetchBudget:
        problem, tuning = self.problem, self.tuning
        steps = max(1, int(tuning.prefetch_pace * all_steps / tasks))
        if not wanted:
            return PrefetchBudget(0, steps, None)
        elements = problem.window_entries(block.box) * block.in_channels + block.positions * block.out_channels
        size = min(block.groups * elements * problem.itemsize, tuning.largest_window_bytes)
        pieces = ceil_div(size, igemm.PREFETCH_PIECE_BYTES)
        # A run earns about two pieces. Short rows leave pieces half empty, so the list may be twice as long.
        longest_run = max(tuning.shortest_prefetch_run_bytes // problem.vector_bytes, 2 * steps // pieces)
        return PrefetchBudget(2 * pieces + tuning.spare_prefetch_pieces, steps, longest_run)

    def traits(self, prefetch: PrefetchBudget, *others: tuple[str, object]) -> tuple[str, ...]:
        """`others` pairs each further trait with whether it holds."""
        pairs = *others, ("prefetches", prefetch.pieces)
        return LANE_TRAITS[self.lanes], *[trait for trait, holds in pairs if holds]


def tiles_of(tile: RegisterTile, block: Block) -> dict[str, tuple[int, ...]]:
    return {
        "registers": (tile.height, tile.width),
        "box": tuple(block.box),
        "block": (block.groups, block.in_channels, block.out_channels),
    }
