"""3x3 depthwise convolution and its input gradient, with dense rows or dense channels. See kernels/conv/depthwise_3x3.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.depthwise_kernels cimport Plane, depthwise_kernels
from convdrop._native.finish cimport Finish, finish_box
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Nest, add_loop, copy_nest, kAxes


cdef enum:
    kTaps = 9
    kPackedRows = kTaps + 1  # the last is the bias


cdef struct Staging:
    # See Depthwise3x3Tiling. These describe the operands, and the Plane describes their staged copies.
    int64_t source_rows, source_width, source_row, out_row
    int64_t source_bytes  # of the copy; 0 if nothing is staged


cdef struct Job:
    const Kernels* kernels
    void (*kernel)(const Plane*) noexcept nogil
    Plane plane  # the first; with channels last, a plane is a whole sample
    Staging staging
    const Finish* finish
    int64_t width, planes, planes_per_sample, rows, band, bands, planes_per_task, row_bytes, worker_bytes
    int64_t source_sample, source_group, out_sample, out_group, weight_group, bias_group


cdef void copy_plane(
    const Kernels* kernels, char* to, int64_t to_row, const char* source, int64_t source_row, int64_t rows, int64_t width
) noexcept nogil:
    cdef Nest nest
    nest.depth = 0
    add_loop(&nest, width, kernels.itemsize, kernels.itemsize, 0)
    add_loop(&nest, rows, to_row, source_row, 0)
    copy_nest(kernels, &nest, to, source, True)


cdef void convolve_staged(const Job* job, Plane plane) noexcept nogil:
    """The border of the staged source is zero already."""
    cdef const Staging* staging = &job.staging
    cdef int64_t size = job.kernels.itemsize
    cdef char* source = plane.spare + job.row_bytes
    cdef char* out = plane.out
    copy_plane(
        job.kernels, source + plane.source_row + size, plane.source_row, plane.source, staging.source_row,
        staging.source_rows, staging.source_width,
    )
    plane.source, plane.end_row = source, plane.source_rows * plane.stride
    if plane.stride > 1:
        plane.out = source + staging.source_bytes
    job.kernel(&plane)
    if plane.stride > 1:
        copy_plane(job.kernels, out, staging.out_row, plane.out + plane.out_row + size, plane.out_row, job.rows, job.width)


cdef void convolve_planes(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Plane plane = job.plane
    cdef int64_t first = task // job.bands * job.planes_per_task
    cdef int64_t sample = first // job.planes_per_sample, group = first % job.planes_per_sample
    plane.first_row = task % job.bands * job.band
    plane.end_row = min(job.rows, plane.first_row + job.band)
    plane.spare += worker * job.worker_bytes
    memset(plane.spare + job.row_bytes, 0, job.staging.source_bytes)
    cdef int64_t[kAxes] start = [0, 0, plane.first_row, 0, 0, 0]
    cdef int64_t[kAxes] sizes = [1, 1, plane.end_row - plane.first_row, job.width, max(1, plane.channels), 1]
    for _ in range(min(job.planes - first, job.planes_per_task)):
        plane.source = job.plane.source + sample * job.source_sample + group * job.source_group
        plane.out = job.plane.out + sample * job.out_sample + group * job.out_group
        plane.weight = job.plane.weight + group * job.weight_group
        plane.bias = job.plane.bias + group * job.bias_group
        if job.staging.source_bytes:
            convolve_staged(job, plane)
        else:
            job.kernel(&plane)
        start[1], start[4] = sample, group
        finish_box(job.finish, start, sizes, plane.epilogue != NULL)
        group += 1
        if group == job.planes_per_sample:
            sample, group = sample + 1, 0


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's Depthwise3x3."""

    cdef Job job
    cdef int workers

    def __init__(self, call):
        cdef Job* job = &self.job
        cdef Plane* plane = &job.plane
        problem, tiling = call.problem, call.tiling
        _, batch, height, width = problem.axes
        plane.channels = problem.groups if tiling.channels_last else 0
        plane.source_row, plane.out_row, plane.weight_row = height.strides
        plane.source_pixel, plane.out_pixel, plane.weight_column = width.strides
        plane.source_rows, plane.source_width, plane.steps = height.source_size, width.source_size, min(width.size, width.source_size)
        plane.top, plane.left, plane.pads_right = height.padding, width.padding, tiling.pads_right
        plane.stride, plane.transposed, plane.is_cached = width.stride * width.phases, width.transposed, tiling.is_cached

        job.kernels, job.rows, job.width = kernels_for(problem.itemsize), height.size, width.size
        job.kernel = depthwise_kernels(job.kernels).depthwise_3x3
        if tiling.narrow:
            job.kernel = depthwise_kernels(job.kernels).depthwise_3x3_narrow
        job.planes_per_sample = 1 if plane.channels else problem.groups
        job.planes = batch.size * job.planes_per_sample
        job.source_sample, job.out_sample, _ = batch.strides
        job.source_group, job.out_group = problem.source_strides.group, problem.output_strides.group
        job.weight_group = problem.weight_strides.group
        job.band, job.planes_per_task = tiling.band_rows, tiling.planes_per_task
        job.bands, job.row_bytes, job.worker_bytes = ceil_div(job.rows, job.band), tiling.row_bytes, call.scratch.per_worker
        if tiling.staged_rows:
            self.stage(tiling.staged_rows, tiling.staged_columns)
        self.workers, self.scratch_bytes = call.scratch.workers, call.scratch.total
        self.packed_bytes = kPackedRows * whole_lines(plane.channels * problem.itemsize)

    cdef void stage(self, int64_t rows, int64_t columns) noexcept:
        cdef Plane* plane = &self.job.plane
        cdef int64_t row = columns * self.job.kernels.itemsize
        self.job.staging = Staging(plane.source_rows, plane.source_width, plane.source_row, plane.out_row, whole_lines(rows * row))
        plane.source_rows, plane.source_width, plane.steps, plane.source_row, plane.top, plane.left = rows, columns, columns, row, 1, 1
        if plane.stride > 1:
            plane.out_row = plane.stride * row

    cdef void pack_weights(self, const Operands* operands, char* packed) noexcept nogil:
        """With channels last, each tap and then the bias becomes a dense row of channels."""
        cdef const Plane* plane = &self.job.plane
        cdef int64_t size = self.job.kernels.itemsize, row = self.packed_bytes // kPackedRows
        cdef Nest nest
        nest.depth = 0
        add_loop(&nest, plane.channels, size, operands.bias_stride, 0)
        copy_nest(self.job.kernels, &nest, packed + kTaps * row, operands.bias, True)
        nest.depth = 0
        add_loop(&nest, plane.channels, size, self.job.weight_group, 0)
        add_loop(&nest, 3, row, plane.weight_column, 0)
        add_loop(&nest, 3, 3 * row, plane.weight_row, 0)
        copy_nest(self.job.kernels, &nest, packed, operands.weight, True)

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef Job job = self.job
        cdef Plane* plane = &job.plane
        cdef int64_t row = self.packed_bytes // kPackedRows
        plane.out, plane.source, plane.weight, plane.bias = operands.out, operands.source, operands.weight, operands.bias
        plane.zeros, plane.spare, job.bias_group, job.finish = scratch, scratch + job.row_bytes, operands.bias_stride, operands.finish
        memset(scratch, 0, job.row_bytes)
        if plane.channels:
            if not operands.is_packed:
                plane.weight = plane.spare + self.workers * job.worker_bytes
                self.pack_weights(operands, <char*>plane.weight)
            plane.bias, plane.weight_row, plane.weight_column = plane.weight + kTaps * row, 3 * row, row
            if job.finish != NULL and not plane.transposed and not job.finish.epilogue.adds_residual:
                plane.epilogue = &job.finish.epilogue
        run_tasks(convolve_planes, &job, ceil_div(job.planes, job.planes_per_task) * job.bands, self.workers)
        return True
