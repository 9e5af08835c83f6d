"""The forward pass and the input gradient of square kernels at stride 1, with few output channels in each group."""

from typing import NamedTuple

from convdrop._backend.cpu.planner.plans import PREFERRED, KernelCall, Scratch, Strategy
from convdrop._backend.cpu.planner.problem import Problem
from convdrop._backend.cpu.planner.sizes import spread, whole_lines
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import direct


class DirectTiling(NamedTuple):
    band_rows: int  # a task is a band of rows in each of some units; a unit is one group of one sample
    units_per_task: int
    source_plane: int  # the bytes of a plane that is staged, or 0 if that activation is used in place
    output_plane: int
    prefetch_bytes: int


def _cached_rows(problem: Problem) -> int:
    """The source rows that stay in L2 from one strip of columns to the next."""
    return problem.tuning.window_bytes // (problem.in_channels * problem.width.source_size * problem.itemsize)


class Direct(Strategy):
    """kernels/conv/direct.h. It works on planes, so a channels-last activation is staged, a band of rows at a time."""

    name = "direct"

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        height, width, tuning = problem.height, problem.width, problem.tuning
        if not (
            problem.machine.mask_registers
            and problem.may_skip
            and problem.out_channels <= direct.MAX_OUT_CHANNELS
            and problem.is_batch_of_planes()
            and height.taps == width.taps in (3, 5, 7)
            and all(axis.stride == axis.phases == axis.dilation == 1 for axis in (height, width))
            and max(height.padding, width.padding) < width.taps
        ):
            return False
        worth_staging = problem.groups == 1 and problem.in_channels >= tuning.direct_staged_channels
        strip_lanes = min(2 * problem.vector, round_up(width.size, problem.vector))
        return (
            (problem.has_dense_rows() or worth_staging)
            and width.size >= tuning.direct_lane_share * strip_lanes
            and _cached_rows(problem) >= min(height.size, tuning.direct_rows_per_overlap * (height.taps - 1))
        )

    def cost(self) -> float:
        return PREFERRED

    def plan(self) -> tuple[KernelCall, ...]:
        problem, tuning, height, width = self.problem, self.problem.tuning, self.problem.height, self.problem.width
        units = problem.batch.size * problem.groups
        unit_weights = problem.out_channels * problem.in_channels * problem.taps
        unit_work = height.size * width.size * unit_weights
        workers = problem.machine.workers_for(units * unit_work, tuning.direct_task_work)
        least_bands = 1 if units >= tuning.balanced_tasks_per_worker * workers else workers
        band_rows = ceil_div(height.size, max(ceil_div(height.size, _cached_rows(problem)), least_bands))
        units_per_task = max(1, tuning.direct_task_work // unit_work) if band_rows == height.size else 1

        def staged_plane(rows: int, columns: int, column_stride: int) -> int:
            return 0 if column_stride == problem.itemsize else spread(whole_lines(rows * columns * problem.itemsize))

        source_rows = min(height.source_size, band_rows + height.taps - 1)
        source_plane = staged_plane(source_rows, width.source_size, width.strides.source)
        output_plane = staged_plane(band_rows, width.size, width.strides.output)
        stages = problem.in_channels * source_plane + problem.out_channels * output_plane
        call = KernelCall(
            kernel="direct",
            tiles={"task": (units_per_task, band_rows, width.size)},
            traits=("staged as planes",) if stages else (),
            scratch=Scratch(whole_lines(problem.groups * unit_weights * problem.itemsize), stages, workers),
            problem=problem,
            tiling=DirectTiling(band_rows, units_per_task, source_plane, output_plane, tuning.direct_prefetch_bytes),
            runner=direct.Runner,
            skips_padding=True,
        )
        return (call,)
