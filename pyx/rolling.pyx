"""Square kernels at stride 1 over planes, with few outputs in each group. See kernels/rolling.h."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Band, Kernels, ceil_div, kMaxRollingOuts
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for


cdef enum:
    kTaskWork = 1 << 18  # multiply-adds
    kNearest = 4096  # bytes that are fetched ahead


cdef struct Job:
    const Kernels* kernels
    Band band  # of the first unit: one group of one sample
    int64_t units, groups, rows, band_rows, bands, units_per_task
    int64_t source_sample, source_group, out_sample, out_group, weight_group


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
        job.kernels.rolling(&band)
        group += 1
        if group == job.groups:
            sample, group = sample + 1, 0


def has_dense_weights(problem):
    """Whether they fill one range of memory, with the taps of each kernel in row-major order."""
    height, width = problem.axes[2:]
    size = problem.taps * problem.itemsize
    for stride, count in sorted(zip(problem.weight_strides[3:], (problem.channels, problem.groups, problem.outs))):
        if count > 1 and stride != size:
            return False
        size *= count
    return (height.strides[2], width.strides[2]) == (width.taps * problem.itemsize, problem.itemsize)


def most_rows(problem, budget):
    """The source rows that stay in the cache from one strip of columns to the next."""
    return budget.window // (problem.channels * problem.axes[3].source_size * problem.itemsize)


def fits(problem, budget):
    outer, batch, height, width = problem.axes
    return (
        problem.mask_registers and problem.outs <= kMaxRollingOuts and outer.size == outer.taps == 1 and batch.pointwise
        and height.taps == width.taps and width.taps in (3, 5, 7)
        and all([axis.stride == axis.phases == axis.dilation == 1 and axis.padding < axis.taps for axis in (height, width)])
        and width.strides[0] == width.strides[1] == problem.itemsize and has_dense_weights(problem)
        # Each band reads the rows at its ends again.
        and most_rows(problem, budget) >= min(height.size, 8 * (height.taps - 1))
    )


cdef double NO_BIAS = 0


cdef class Plan:
    """For a problem that `fits`. It skips the rows of padding."""

    cdef Job job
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
        band.weight_channel, job.weight_group, band.weight_out = problem.weight_strides[3:]
        job.kernels, job.groups, job.rows = kernels_for(problem.itemsize), problem.groups, height.size
        job.units = batch.size * problem.groups
        job.source_sample, job.out_sample, _ = batch.strides
        self.weight_bytes = problem.groups * problem.outs * problem.channels * problem.taps * problem.itemsize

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

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        """False, with nothing written, if a weight is not finite."""
        cdef Job job = self.job
        cdef bint finite
        job.band.out, job.band.source, job.band.weight = <char*>out + self.out_start, <char*>source + self.source_start, <char*>weight
        job.band.bias, job.band.bias_out = <const char*>(bias or <size_t>&NO_BIAS), bias_stride * job.kernels.itemsize
        with nogil:
            finite = job.kernels.all_finite(job.band.weight, self.weight_bytes)
            if finite:
                run_tasks(convolve_bands, &job, ceil_div(job.units, job.units_per_task) * job.bands, self.workers)
        return finite
