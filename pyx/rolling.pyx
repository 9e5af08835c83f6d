"""Square kernels at stride 1 with few outputs in each group. See kernels/rolling.h.

The kernel works on planes. An activation with channels last is staged as planes, one band of rows at a time.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from convdrop._native.kernels cimport Band, Kernels, bias_at, ceil_div, kMaxRollingOuts
from convdrop._native.layouts import round_up, spread
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for
from convdrop._native.strided cimport Nest, add_loop, copy_nest


cdef enum:
    kTaskWork = 1 << 18  # multiply-adds
    kNearest = 4096  # bytes that are fetched ahead


cdef struct Stage:
    int64_t plane, bytes  # of the stage; no bytes if the activation is used where it lies
    int64_t channels, width, channel, row, pixel  # of the activation


cdef struct Job:
    const Kernels* kernels
    Band band  # of the first unit: one group of one sample
    int64_t units, groups, rows, band_rows, bands, units_per_task
    int64_t source_sample, source_group, out_sample, out_group, weight_group
    Stage source, out
    char* stages


cdef void move_rows(const Kernels* kernels, const Stage* stage, char* room, char* plain, int64_t rows, bint inwards) noexcept nogil:
    """Copies rows to or from the stage, in the order of their addresses."""
    cdef int64_t size = kernels.itemsize
    cdef int64_t[3] counts = [stage.width, rows, stage.channels]
    cdef int64_t[2][3] strides = [[size, stage.width * size, stage.plane], [stage.pixel, llabs(stage.row), stage.channel]]
    cdef Nest nest
    cdef int level
    nest.depth = 0
    for level in range(3):
        add_loop(&nest, counts[level], strides[not inwards][level], strides[inwards][level], 0)
    copy_nest(kernels, &nest, room if inwards else plain, plain if inwards else room, inwards)


cdef inline int64_t lowest(int64_t first, int64_t end, int64_t row) noexcept nogil:
    return min(first * row, (end - 1) * row)


cdef void convolve_band(const Job* job, Band band, char* room) noexcept nogil:
    cdef int64_t first = max(0, band.first_row - band.top), end = min(band.source_rows, band.end_row - band.top + band.taps - 1)
    cdef char* source = <char*>band.source + lowest(first, end, job.source.row)
    cdef char* out = band.out + lowest(band.first_row, band.end_row, job.out.row)
    if job.source.bytes:
        move_rows(job.kernels, &job.source, room, source, end - first, True)
        # A stage is as large as its rows, so prefetching at a fixed distance from it covers the next ones.
        band.source, band.next_source = room - lowest(first, end, band.source_row), band.next_source + (source - room)
    room += job.source.bytes
    if job.out.bytes:
        band.out, band.next_out = room - lowest(band.first_row, band.end_row, band.out_row), 0
    job.kernels.rolling(&band)
    if job.out.bytes:
        move_rows(job.kernels, &job.out, room, out, band.end_row - band.first_row, False)


cdef void convolve_bands(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Band band = job.band
    cdef int64_t first = task // job.bands * job.units_per_task, sample = first // job.groups, group = first % job.groups
    band.first_row = task % job.bands * job.band_rows
    band.end_row = min(job.rows, band.first_row + job.band_rows)
    for _ in range(min(job.units - first, job.units_per_task)):
        band.source = job.band.source + sample * job.source_sample + group * job.source_group
        band.out = job.band.out + sample * job.out_sample + group * job.out_group
        band.weight = job.band.weight + group * job.weight_group
        band.bias = job.band.bias + group * band.outs * band.bias_out
        convolve_band(job, band, job.stages + worker * (job.source.bytes + job.out.bytes))
        group += 1
        if group == job.groups:
            sample, group = sample + 1, 0


def most_rows(problem, budget):
    """The source rows that stay in the cache from one strip of columns to the next."""
    return budget.window // (problem.channels * problem.axes[3].source_size * problem.itemsize)


def fits(problem, budget):
    outer, batch, height, width = problem.axes
    planar = width.strides[0] == width.strides[1] == problem.itemsize
    return (
        problem.mask_registers and problem.outs <= kMaxRollingOuts and outer.size == outer.taps == 1 and batch.pointwise
        and height.taps == width.taps and width.taps in (3, 5, 7)
        and all([axis.stride == axis.phases == axis.dilation == 1 and axis.padding < axis.taps for axis in (height, width)])
        and (planar or problem.groups == 1 and problem.channels >= 8)
        and width.size >= budget.rolling_share * min(2 * problem.vector, round_up(width.size, problem.vector))
        # Each band reads the rows at its ends again.
        and most_rows(problem, budget) >= min(height.size, 8 * (height.taps - 1))
    )


cdef void set_stage(Stage* stage, int64_t* row, int64_t* channel, int64_t pixel, int64_t width, rows, channels, size) except *:
    """If a row is not dense, `row` and `channel` become the strides of the stage."""
    stage[0] = Stage(spread(whole_lines(rows * width * size)), 0, channels, width, channel[0], row[0], pixel)
    if pixel != size:
        stage.bytes, channel[0], row[0] = channels * stage.plane, stage.plane, width * size * (-1 if row[0] < 0 else 1)


cdef class Plan:
    """For a problem that `fits`. It skips the rows of padding."""

    cdef Job job
    cdef Nest weights  # their copy to dense kernels
    cdef int workers
    cdef int64_t source_start, out_start, weight_bytes
    cdef readonly int64_t workspace

    def __init__(self, problem, budget):
        cdef Job* job = &self.job
        cdef Band* band = &job.band
        _, batch, height, width = problem.axes
        band.taps, band.channels, band.outs = width.taps, problem.channels, problem.outs
        band.source_rows, band.source_width, band.out_width = height.source_size, width.source_size, width.size
        band.first_tap, band.tap_step, band.top = width.offset(0), width.offset(1) - width.offset(0), height.padding
        band.source_row, band.out_row, _ = height.strides
        job.source_group, band.source_channel = problem.source_strides[4:]
        job.out_group, band.out_channel = problem.position_strides[4:]
        job.kernels, job.groups, job.rows = kernels_for(problem.itemsize), problem.groups, height.size
        job.units = batch.size * problem.groups
        job.source_sample, job.out_sample, _ = batch.strides

        _, kernel_row, tap, channel, group, out = problem.weight_strides
        self.weights.depth, self.weight_bytes = 0, problem.itemsize
        for count, stride in (band.taps, tap), (band.taps, kernel_row), (band.channels, channel), (band.outs, out), (job.groups, group):
            add_loop(&self.weights, count, self.weight_bytes, stride, 0)
            self.weight_bytes *= count
        band.weight_channel = problem.taps * problem.itemsize
        band.weight_out, job.weight_group = band.channels * band.weight_channel, self.weight_bytes // job.groups

        cdef int64_t work = height.size * width.size * problem.outs * problem.channels * problem.taps
        self.workers = workers_for(job.units * work, kTaskWork)
        job.bands = max(ceil_div(job.rows, most_rows(problem, budget)), 1 if job.units >= 4 * self.workers else self.workers)
        job.band_rows = ceil_div(job.rows, job.bands)
        job.bands = ceil_div(job.rows, job.band_rows)
        job.units_per_task = max(1, kTaskWork // work) if job.bands == 1 else 1
        if height.transposed:
            # Its taps read upwards, so turn both planes over.
            self.source_start, self.out_start = (height.source_size - 1) * band.source_row, (height.size - 1) * band.out_row
            band.source_row, band.out_row, band.top = -band.source_row, -band.out_row, band.top + height.size - height.source_size
        if job.bands > 1:
            band.next_source, band.next_out = job.band_rows * band.source_row, job.band_rows * band.out_row
        else:
            band.next_source, band.next_out = (job.source_group, job.out_group) if job.groups > 1 else batch.strides[:2]
            units = ceil_div(kNearest, max(1, abs(band.next_source)))
            band.next_source, band.next_out = units * band.next_source, units * band.next_out

        size, rows = problem.itemsize, min(band.source_rows, job.band_rows + band.taps - 1)
        set_stage(&job.source, &band.source_row, &band.source_channel, width.strides[0], band.source_width, rows, band.channels, size)
        set_stage(&job.out, &band.out_row, &band.out_channel, width.strides[1], band.out_width, job.band_rows, band.outs, size)
        self.workspace = whole_lines(self.weight_bytes) + self.workers * (job.source.bytes + job.out.bytes)

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        """False, with nothing written, if a weight is not finite."""
        cdef Job job = self.job
        cdef Nest weights = self.weights
        cdef Buffer scratch = allocate(self.workspace)
        cdef bint finite
        job.band.out, job.band.source = <char*>out + self.out_start, <char*>source + self.source_start
        job.band.weight, job.stages = scratch.data, scratch.data + whole_lines(self.weight_bytes)
        job.band.bias, job.band.bias_out = bias_at(bias), bias_stride * job.kernels.itemsize
        with nogil:
            copy_nest(job.kernels, &weights, scratch.data, <const char*>weight, True)
            finite = job.kernels.all_finite(scratch.data, self.weight_bytes)
            if finite:
                run_tasks(convolve_bands, &job, ceil_div(job.units, job.units_per_task) * job.bands, self.workers)
        return finite
