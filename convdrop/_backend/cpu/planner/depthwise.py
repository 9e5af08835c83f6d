"""The forward pass and the input gradient of depthwise layers, on kernels that read their operands in place."""

from typing import NamedTuple

from convdrop._backend.cpu.planner.plans import PREFERRED, KernelCall, Scratch, Strategy
from convdrop._backend.cpu.planner.problem import Problem
from convdrop._backend.cpu.planner.sizes import whole_lines
from convdrop._core.counts import ceil_div
from convdrop._native import depthwise_3x3, depthwise_nhwc


class Depthwise3x3Tiling(NamedTuple):
    band_rows: int  # a task is a band of rows in each of some planes
    planes_per_task: int
    narrow: bool  # whether kernels/conv/depthwise_3x3_narrow.h runs it
    channels_last: bool  # a plane is then a whole sample
    pads_right: bool
    # An unpadded transposed layer is a padded one on a source with a border of zeros. These are the sides of that
    # source, or zeros. At stride 2 its output has a border too, and is staged as well.
    staged_rows: int
    staged_columns: int
    row_bytes: int
    is_cached: bool


class DepthwiseNhwcTiling(NamedTuple):
    rows_per_task: int
    row_pieces: int
    packed_bytes: int


def _pads_right(problem: Problem) -> bool:
    return problem.width.transposed or problem.width.padding_after() > 0


def _staged_sides(problem: Problem) -> tuple[int, int]:
    """The `staged_rows` and `staged_columns` of Depthwise3x3Tiling."""
    height, width = problem.height, problem.width
    rows, columns = (ceil_div(axis.size + axis.phases - 1, axis.phases) for axis in (height, width))
    is_staged = (
        width.transposed
        and height.padding == width.padding == 0
        and problem.machine.has_few_registers
        and problem.has_dense_rows()
        and not problem.has_dense_groups()
        and columns >= max(problem.vector, problem.tuning.depthwise_staged_width * (width.phases == 1))
        and rows > height.source_size
        and columns > width.source_size
        and height.size * width.size * problem.itemsize <= problem.tuning.depthwise_staged_bytes
    )
    return (rows, columns) if is_staged else (0, 0)


def _is_narrow(problem: Problem) -> bool:
    """Whether a whole row fits in two masked vectors."""
    width = problem.width
    is_short = min(width.size, width.source_size) <= 2 * problem.vector
    return problem.machine.mask_registers > 0 and width.padding == 1 and is_short


class Depthwise3x3(Strategy):
    """kernels/conv/depthwise_3x3.h: stride 1 or 2, padding of at most 1, and dense rows or dense channels."""

    name = "depthwise_3x3"

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        height, width = problem.height, problem.width
        stride = width.stride * width.phases
        if not (
            problem.in_channels == problem.out_channels == 1
            and problem.is_batch_of_planes()
            and height.taps == width.taps == 3
            and height.dilation == width.dilation == 1
            and height.stride * height.phases == stride <= 2
            and max(height.padding, width.padding) <= 1
            and (width.transposed or max(height.padding_after(), width.padding_after()) <= 1)
            and min(width.strides.source, width.strides.output) > 0
            and problem.row_bytes() <= problem.tuning.depthwise_row_bytes
        ):
            return False
        if any(_staged_sides(problem)):
            return True
        if width.transposed and not (height.padding == width.padding == 1 and width.size == width.source_size * stride):
            return False
        if problem.has_dense_groups():
            return True
        if not problem.has_dense_rows() or problem.vector == 1:
            return False
        holds_a_vector = min(width.size, width.source_size) >= problem.vector
        return _is_narrow(problem) or (holds_a_vector and not (width.stride == 2 and _pads_right(problem)))

    def cost(self) -> float:
        return PREFERRED

    def plan(self) -> tuple[KernelCall, ...]:
        problem, tuning = self.problem, self.problem.tuning
        channels_last = problem.has_dense_groups()
        narrow = _is_narrow(problem) and not channels_last
        row_outputs = problem.width.size * (problem.groups if channels_last else 1)
        task_outputs, multiple = tuning.depthwise_task_outputs, tuning.depthwise_band_multiple
        outputs = problem.positions * problem.groups
        workers = problem.machine.workers_for(outputs, task_outputs)
        if problem.machine.has_many_threads:
            workers = problem.machine.workers_for(outputs * problem.width.stride, tuning.depthwise_worker_outputs)
            task_outputs = min(task_outputs, outputs // (workers * tuning.balanced_tasks_per_worker))
        band_rows = multiple * max(1, task_outputs // (multiple * row_outputs))
        planes_per_task = max(1, task_outputs // (problem.height.size * row_outputs))

        is_cached = problem.is_packed or outputs * problem.itemsize <= tuning.depthwise_cached_bytes
        rows, columns = _staged_sides(problem)
        phases = problem.width.phases
        band_rows = rows * phases or band_rows
        stages = whole_lines(rows * columns * problem.itemsize) * (1 + (phases > 1) * phases**2)

        # All share a row of zeros for the padding. Each worker has a row that takes the results past its band's end.
        row = whole_lines(max(problem.row_bytes(), columns * phases * problem.itemsize))
        weights_and_bias = (problem.taps + 1) * whole_lines(problem.groups * problem.itemsize) if channels_last else 0
        call = KernelCall(
            kernel="depthwise_3x3_narrow" if narrow else "depthwise_3x3",
            tiles={"task": (planes_per_task, min(band_rows, problem.height.size), problem.width.size)},
            traits=("channels last",) if channels_last else ("stages planes",) if rows else (),
            scratch=Scratch(row + weights_and_bias, row + stages, workers),
            problem=problem,
            tiling=Depthwise3x3Tiling(
                band_rows, planes_per_task, narrow, channels_last, _pads_right(problem), rows, columns, row, is_cached
            ),
            runner=depthwise_3x3.Runner,
            packing=self.name if channels_last else None,
        )
        return (call,)


def has_nhwc_shape(problem: Problem) -> bool:
    """Whether kernels/conv/depthwise_nhwc.h and its weight gradient both take this shape."""
    group, width = problem.in_channels, problem.width
    return (
        problem.out_channels == group <= min(problem.vector, depthwise_nhwc.MAX_GROUP)
        and group.bit_count() == 1
        and 1 < problem.vector <= problem.groups * group
        and problem.is_batch_of_planes()
        and (width.taps == 3 or (group == 1 and width.taps in (5, 7)))
        and width.dilation == 1
        and width.ends_meet_the_source()
    )


def flat_channel_strides(problem: Problem) -> tuple[int, int] | None:
    """The strides of the source and the output along all their channels, or None if groups do not follow on."""
    found = []
    for strides, count in (problem.source_strides, problem.in_channels), (problem.output_strides, problem.out_channels):
        if count > 1 and strides.group != count * strides.channel:
            return None
        found.append(strides.channel if count > 1 else strides.group)
    return found[0], found[1]


class DepthwiseNhwc(Strategy):
    """kernels/conv/depthwise_nhwc.h: channels-last depthwise layers and small square groups, at stride 1."""

    name = "depthwise_nhwc"

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        return (
            problem.may_skip
            and has_nhwc_shape(problem)
            and problem.width.stride == problem.width.phases == problem.height.phases == 1
            and flat_channel_strides(problem) == (problem.itemsize, problem.itemsize)
        )

    def cost(self) -> float:
        return PREFERRED

    def plan(self) -> tuple[KernelCall, ...]:
        problem, tuning = self.problem, self.problem.tuning
        channels, depth = problem.groups * problem.out_channels, problem.in_channels * problem.taps
        rows_per_task = max(1, tuning.direct_task_work // (problem.width.size * channels * depth))
        row_pieces = ceil_div(problem.width.size, tuning.nhwc_task_width)
        weights_and_bias = ceil_div(channels, problem.vector) * (depth + 1) * problem.vector_bytes
        workers = problem.machine.workers_for(problem.positions * channels * depth, tuning.direct_task_work)
        if problem.machine.has_many_threads:
            wanted = workers // ceil_div(problem.batch.size * problem.height.size, rows_per_task)
            row_pieces = max(row_pieces, min(wanted, problem.width.size // tuning.least_nhwc_task_width))
        call = KernelCall(
            kernel="depthwise_nhwc",
            tiles={"task": (rows_per_task, ceil_div(problem.width.size, row_pieces))},
            traits=(),
            scratch=Scratch(0 if problem.is_packed else weights_and_bias, 0, workers),
            problem=problem,
            tiling=DepthwiseNhwcTiling(rows_per_task, row_pieces, weights_and_bias),
            runner=depthwise_nhwc.Runner,
            skips_padding=True,
            packing=self.name,
        )
        return (call,)
