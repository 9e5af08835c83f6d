"""How the forward pass or the input gradient would run on the micro-kernel, and what that would cost."""

from math import prod

from convdrop._backend.cpu.planner.igemm.layouts import Block, WindowOrder
from convdrop._backend.cpu.planner.igemm.micro_kernel import NO_SKIPS, MicroKernelStrategy, Skips
from convdrop._backend.cpu.planner.problem import ActivationStrides, Problem
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div


class ForwardModel(MicroKernelStrategy):
    """What the lanes of forward.py share. Each kind says how it reads the source, and how it writes the output."""

    kernel = "igemm"
    streams = False  # whether kernels/conv/packed.h runs it

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        tuning = self.tuning
        self.phases = phases = prod([min(axis.phases, axis.size) for axis in problem.axes])
        self.depth = max(1, problem.taps * problem.in_channels / phases)
        self.stores_in_place = self.can_store_in_place()
        self.points = self.count_points()
        if self.over_points:
            self.skips, self.reads_in_place = NO_SKIPS, self.lanes == Lanes.MASKED
        else:
            readable = not problem.planar_source and self.lanes_are_dense_in(problem.source_strides)
            worth_skipping = self.depth * problem.out_channels >= tuning.skip_work
            to_read_in_place = readable and (worth_skipping or self.lanes == Lanes.GROUPS)
            self.skips = self.choose_skips(worth_skipping, to_read_in_place) if problem.may_skip else NO_SKIPS
            self.reads_in_place = readable and not self.reads_padding(self.skips)
        self.crops = self.choose_crops()
        self.unskipped = self.unskipped_share(self.skips)
        self.unskipped *= prod(
            [1 - axis.idle_share() for axis, crops in zip(problem.axes, self.crops, strict=True) if crops]
        )
        self.is_short = phases == 1 and self.suits_short_reduction()
        self.width, self.cycles = self.estimate_arithmetic()
        self.add_copies()

    @classmethod
    def can_mask(cls, problem: Problem) -> bool:
        return (
            problem.machine.mask_registers > 0
            and problem.source_strides.column == problem.itemsize
            and problem.width.stride == 1
            and all(axis.padding <= axis.source_size for axis in problem.axes)
        )

    def choose_crops(self) -> Skips:
        """The axes that have too many taps to skip their padding, but leave out the taps that read nothing else."""
        problem = self.problem
        if not problem.may_skip or problem.is_packed or self.lanes == Lanes.MASKED:
            return NO_SKIPS
        axes = zip(problem.axes, self.skips, strict=True)
        return [not skips and axis.idle_share() >= self.tuning.crop_share for axis, skips in axes]

    # What depends on the lanes.

    def lanes_are_dense_in(self, strides: ActivationStrides) -> bool:
        return strides.column == self.problem.itemsize

    def can_store_in_place(self) -> bool:
        """Whether tiles can write to the output itself. If not, a box is staged and then unpacked."""
        return self.lanes_are_dense_in(self.problem.output_strides)

    def suits_short_reduction(self) -> bool:
        return (
            self.lanes != Lanes.GROUPS
            and self.depth <= self.problem.machine.short_depth
            and self.problem.out_channels >= self.tuning.short_out_channels
        )

    def count_points(self) -> int:
        return self.problem.positions

    def widest_tile(self) -> int | None:
        return None

    def transposed_channels(self, channels: int, planar: bool) -> int:
        """The side along channels of the transposes that pack or unpack an activation."""
        return channels * self.problem.groups

    def window_order(self) -> WindowOrder:
        """If the source is packed."""
        return "positions"

    # The cost.

    def estimate_arithmetic(self) -> tuple[int, float]:
        """The tile's width, and the cycles that all the tiles take."""
        problem, tuning, points, columns = self.problem, self.tuning, self.points, self.columns
        if self.is_short:
            width = min(columns, 1 if self.over_points else 2)  # kernels/conv/short_reduction.h has no others
            per_vector = self.depth * tuning.short_step_cycles + tuning.short_store_cycles
            cycles = self.units * points * columns * per_vector
        else:
            width, step = self.choose_width(points, self.widest_tile())
            cycles = self.units * (step * self.depth * self.unskipped + tuning.store_cycles * points * columns)
            if self.lanes == Lanes.MASKED:
                # Unpacked rows stay in the cache less well from one panel to the next, above all if they are many.
                crowded = problem.taps > 1 or problem.in_channels > tuning.masked_crowded_channels
                rereading = tuning.masked_crowded_penalty if crowded else tuning.masked_reread_penalty
                cycles *= (rereading if columns > width else 1) + tuning.mask_load_steps / (problem.in_channels * width)
        straddles = self.over_points and problem.wide_vectors and problem.width.taps > 1
        if straddles and self.depth >= tuning.straddle_depth and problem.out_channels > 2 * problem.vector:
            cycles *= tuning.straddle_penalty
        has_tall_kernel = problem.taps > problem.width.taps and self.depth >= tuning.straddle_depth
        if self.over_points and has_tall_kernel and problem.machine.has_few_registers:
            cycles *= tuning.tall_kernel_penalty
        return width, cycles

    def add_copies(self) -> None:
        problem, tuning, over_points = self.problem, self.tuning, self.over_points
        if not self.reads_in_place:
            side = self.transposed_channels(problem.in_channels, problem.planar_source)
            each = self.copy_cycles(problem.planar_source, over_points, side, problem.width.stride)
            entries = problem.window_entries(problem.sizes, over_points)
            self.cycles += entries * problem.groups * problem.in_channels * each
        if not self.stores_in_place:
            side = self.transposed_channels(problem.out_channels, problem.planar_output)
            each = self.copy_cycles(over_points, problem.planar_output, side, problem.width.phases)
            self.cycles += problem.positions * problem.groups * problem.out_channels * each
        weights = 0 if problem.is_packed else problem.groups * problem.out_channels * problem.in_channels * problem.taps
        self.cycles += weights * (tuning.scalar_weight_pack_cycles if over_points else tuning.weight_pack_cycles)

    # What the blocks and the call ask.

    def box_of(self, positions: int) -> list[int]:
        return self.problem.box_of(positions, self.problem.vector if self.over_points else 1)

    def least_positions(self) -> int:
        """A box should fill a few tiles in each class."""
        if self.is_short and self.over_points:
            return self.tuning.short_box_positions
        classes = prod([axis.classes() for axis, skip in zip(self.problem.axes, self.skips, strict=True) if skip])
        return max(self.tuning.least_box_positions, self.tuning.points_per_class * classes)

    def weight_bytes(self, out_channels: int) -> int:
        """In one unit."""
        problem = self.problem
        return out_channels * problem.taps * problem.in_channels * problem.itemsize * self.group_lanes

    def choose_sweep(self, block: Block, order: WindowOrder) -> int:
        """The panels that a tile of points visits before the next tile starts."""
        if self.over_points and self.is_short:
            return self.tuning.short_sweep
        # A short reduction is bound by its stores, which stream best one panel at a time.
        if self.over_points and (block.out_channels <= self.width or self.depth < self.tuning.store_bound_depth):
            return 1
        return 1 if order == "one vector of groups" else block.groups * block.out_channels

    def choose_depth(self, panel_row_bytes: int) -> int:
        """The steps of the reduction in one cache block."""
        reduction = self.problem.taps * self.problem.in_channels
        if self.over_points:
            return reduction  # vectors of points may overlap, so a resumed chain could be run twice
        return ceil_div(reduction, ceil_div(reduction * panel_row_bytes, 2 * self.tuning.weight_block_bytes))

    def wants_prefetch(self, tile_height: int, slides: bool) -> bool:
        problem, tuning = self.problem, self.tuning
        if self.is_short or (slides and self.reads_in_place):
            return False  # those kernels prefetch by themselves
        # Short runs have no time to spare. With many output channels, most of the traffic is the output's rows,
        # which the hardware prefetches.
        run_fmas = problem.in_channels * tile_height * self.width
        is_hurried = self.depth < tuning.hurried_depth or run_fmas < tuning.hurried_run_fmas
        if self.over_points and is_hurried and problem.out_channels >= tuning.many_out_channels:
            return False
        return not self.is_cached(self.depth)
