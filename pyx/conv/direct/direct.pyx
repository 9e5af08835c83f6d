"""Square kernels at stride 1 with few outputs in each group. See kernels/conv/direct.h.

The kernel works on planes. An activation with channels last is staged as planes, one band of rows at a time.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.direct_kernels cimport Band, direct_kernels, kMaxDirectOutChannels
from convdrop._native.finish cimport Finish, finish_box
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Nest, add_loop, copy_nest, kAxes

MAX_OUT_CHANNELS = kMaxDirectOutChannels  # for the planner


cdef struct Stage:
    int64_t plane, bytes  # of the stage; no bytes if the activation is used in place
    int64_t channels, width, channel, row, pixel  # of the activation


cdef struct Job:
    const Kernels* kernels
    Band band  # of the first unit: one group of one sample
    int64_t units, groups, rows, band_rows, bands, units_per_task
    int64_t source_sample, source_group, out_sample, out_group, weight_group
    Stage source, out
    char* stages
    const Finish* finish
    bint is_flipped  # its rows count from the last


cdef void move_rows(const Kernels* kernels, const Stage* stage, char* scratch, char* plain, int64_t rows, bint inwards) noexcept nogil:
    """Copies rows to or from the stage, in the order of their addresses."""
    cdef int64_t size = kernels.itemsize
    cdef int64_t[3] counts = [stage.width, rows, stage.channels]
    cdef int64_t[2][3] strides = [[size, stage.width * size, stage.plane], [stage.pixel, llabs(stage.row), stage.channel]]
    cdef Nest nest
    cdef int level
    nest.depth = 0
    for level in range(3):
        add_loop(&nest, counts[level], strides[not inwards][level], strides[inwards][level], 0)
    copy_nest(kernels, &nest, scratch if inwards else plain, plain if inwards else scratch, inwards)


cdef inline int64_t lowest(int64_t first, int64_t end, int64_t row) noexcept nogil:
    return min(first * row, (end - 1) * row)


cdef void convolve_band(const Job* job, Band band, char* scratch) noexcept nogil:
    cdef int64_t first = max(0, band.first_row - band.top), end = min(band.source_rows, band.end_row - band.top + band.taps - 1)
    cdef char* source = <char*>band.source + lowest(first, end, job.source.row)
    cdef char* out = band.out + lowest(band.first_row, band.end_row, job.out.row)
    if job.source.bytes:
        move_rows(job.kernels, &job.source, scratch, source, end - first, True)
        # The kernel prefetches at a fixed distance from what it reads. The stage is as large as the source rows, so one
        # distance maps it onto the next band's.
        band.source, band.next_source = scratch - lowest(first, end, band.source_row), band.next_source + (source - scratch)
    scratch += job.source.bytes
    if job.out.bytes:
        band.out, band.next_out = scratch - lowest(band.first_row, band.end_row, band.out_row), 0
    direct_kernels(job.kernels).direct(&band)
    if job.out.bytes:
        move_rows(job.kernels, &job.out, scratch, out, band.end_row - band.first_row, False)


cdef void convolve_bands(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Band band = job.band
    cdef int64_t first = task // job.bands * job.units_per_task, sample = first // job.groups, group = first % job.groups
    band.first_row = task % job.bands * job.band_rows
    band.end_row = min(job.rows, band.first_row + job.band_rows)
    cdef int64_t[kAxes] start = [0, 0, job.rows - band.end_row if job.is_flipped else band.first_row, 0, 0, 0]
    cdef int64_t[kAxes] sizes = [1, 1, band.end_row - band.first_row, band.out_width, 1, band.out_channels]
    for _ in range(min(job.units - first, job.units_per_task)):
        band.source = job.band.source + sample * job.source_sample + group * job.source_group
        band.out = job.band.out + sample * job.out_sample + group * job.out_group
        band.weight = job.band.weight + group * job.weight_group
        band.bias = job.band.bias + group * band.out_channels * band.bias_out
        convolve_band(job, band, job.stages + worker * (job.source.bytes + job.out.bytes))
        start[1], start[4] = sample, group
        finish_box(job.finish, start, sizes, False)
        group += 1
        if group == job.groups:
            sample, group = sample + 1, 0


cdef void set_stage(Stage* stage, int64_t* row, int64_t* channel, int64_t pixel, int64_t width, plane, channels, size) except *:
    """If the activation is staged, in planes of `plane` bytes, `row` and `channel` become the strides of the stage."""
    stage[0] = Stage(plane, channels * plane, channels, width, channel[0], row[0], pixel)
    if plane:
        channel[0], row[0] = plane, width * size * (-1 if row[0] < 0 else 1)


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's Direct. It skips the rows of padding."""

    cdef Job job
    cdef Nest weights  # their copy to dense kernels
    cdef int workers
    cdef int64_t source_start, out_start, weight_bytes

    def __init__(self, call):
        cdef Job* job = &self.job
        cdef Band* band = &job.band
        problem, tiling = call.problem, call.tiling
        _, batch, height, width = problem.axes
        band.taps, band.channels, band.out_channels = width.taps, problem.in_channels, problem.out_channels
        band.source_rows, band.source_width, band.out_width = height.source_size, width.source_size, width.size
        band.first_tap, band.tap_step, band.top = width.offset(0), width.offset(1) - width.offset(0), height.padding
        band.source_row, band.out_row, _ = height.strides
        job.source_group, band.source_channel = problem.source_strides.group, problem.source_strides.channel
        job.out_group, band.out_channel = problem.output_strides.group, problem.output_strides.channel
        job.kernels, job.groups, job.rows = kernels_for(problem.itemsize), problem.groups, height.size
        job.units = batch.size * problem.groups
        job.source_sample, job.out_sample, _ = batch.strides

        _, kernel_row, tap, channel, group, out = problem.weight_strides
        self.weights.depth, self.weight_bytes = 0, problem.itemsize
        counts = band.taps, band.taps, band.channels, band.out_channels, job.groups
        for count, stride in zip(counts, (tap, kernel_row, channel, out, group)):
            add_loop(&self.weights, count, self.weight_bytes, stride, 0)
            self.weight_bytes *= count
        band.weight_channel = problem.taps * problem.itemsize
        band.weight_out, job.weight_group = band.channels * band.weight_channel, self.weight_bytes // job.groups

        self.workers, self.scratch_bytes = call.scratch.workers, call.scratch.total
        job.band_rows, job.units_per_task = tiling.band_rows, tiling.units_per_task
        job.bands = ceil_div(job.rows, job.band_rows)
        job.is_flipped = height.transposed
        if job.is_flipped:
            # Transposed taps read upwards, and the kernel only goes down.
            self.source_start, self.out_start = (height.source_size - 1) * band.source_row, (height.size - 1) * band.out_row
            band.source_row, band.out_row, band.top = -band.source_row, -band.out_row, band.top + height.size - height.source_size
        if job.bands > 1:
            band.next_source, band.next_out = job.band_rows * band.source_row, job.band_rows * band.out_row
        else:
            band.next_source, band.next_out = (job.source_group, job.out_group) if job.groups > 1 else batch.strides[:2]
            units = ceil_div(tiling.prefetch_bytes, max(1, abs(band.next_source)))
            band.next_source, band.next_out = units * band.next_source, units * band.next_out

        size, in_plane, out_plane = problem.itemsize, tiling.source_plane, tiling.output_plane
        in_pixel, out_pixel, _ = width.strides
        set_stage(&job.source, &band.source_row, &band.source_channel, in_pixel, band.source_width, in_plane, band.channels, size)
        set_stage(&job.out, &band.out_row, &band.out_channel, out_pixel, band.out_width, out_plane, band.out_channels, size)

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef Job job = self.job
        cdef Nest weights = self.weights
        job.band.out, job.band.source = operands.out + self.out_start, operands.source + self.source_start
        job.band.weight, job.stages = scratch, scratch + whole_lines(self.weight_bytes)
        job.band.bias, job.band.bias_out, job.finish = operands.bias, operands.bias_stride, operands.finish
        copy_nest(job.kernels, &weights, scratch, operands.weight, True)
        if not copy_kernels(job.kernels).all_finite(scratch, self.weight_bytes):
            return False
        run_tasks(convolve_bands, &job, ceil_div(job.units, job.units_per_task) * job.bands, self.workers)
        return True
