"""3x3 depthwise convolution and its input gradient, on memory that is dense along rows or channels. See kernels/conv/depthwise_3x3.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.depthwise_kernels cimport Plane, depthwise_kernels
from convdrop._native.kernels cimport Kernels, bias_at, ceil_div
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Nest, add_loop, copy_nest


cdef struct Job:
    const Kernels* kernels
    void (*kernel)(const Plane*) noexcept nogil
    Plane plane  # the first; with channels last, a plane is a whole sample
    int64_t planes, planes_per_sample, rows, band, bands, planes_per_task, row_bytes
    int64_t source_sample, source_group, out_sample, out_group, weight_group, bias_group


cdef void convolve_planes(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Plane plane = job.plane
    cdef int64_t first = task // job.bands * job.planes_per_task
    cdef int64_t sample = first // job.planes_per_sample, group = first % job.planes_per_sample
    plane.first_row = task % job.bands * job.band
    plane.end_row = min(job.rows, plane.first_row + job.band)
    plane.spare += worker * job.row_bytes
    for _ in range(min(job.planes - first, job.planes_per_task)):
        plane.source = job.plane.source + sample * job.source_sample + group * job.source_group
        plane.out = job.plane.out + sample * job.out_sample + group * job.out_group
        plane.weight = job.plane.weight + group * job.weight_group
        plane.bias = job.plane.bias + group * job.bias_group
        job.kernel(&plane)
        group += 1
        if group == job.planes_per_sample:
            sample, group = sample + 1, 0


cdef void pack_weights(Job* job, char* room) noexcept nogil:
    """Makes each tap, and the bias, a dense row of channels."""
    cdef Plane* plane = &job.plane
    cdef int64_t size = job.kernels.itemsize, row = whole_lines(plane.channels * size)
    cdef Nest nest
    nest.depth = 0
    add_loop(&nest, plane.channels, size, job.bias_group, 0)
    copy_nest(job.kernels, &nest, room + 9 * row, plane.bias, True)
    nest.depth = 0
    add_loop(&nest, plane.channels, size, job.weight_group, 0)
    add_loop(&nest, 3, row, plane.weight_column, 0)
    add_loop(&nest, 3, 3 * row, plane.weight_row, 0)
    copy_nest(job.kernels, &nest, room, plane.weight, True)
    plane.weight, plane.bias, plane.weight_row, plane.weight_column = room, room + 9 * row, 3 * row, row


cdef class Runner:
    """Runs a KernelCall of the planner's Depthwise3x3."""

    cdef Job job
    cdef int workers
    cdef int64_t scratch_bytes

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
        plane.stride, plane.transposed = width.stride * width.phases, width.transposed

        job.kernels, job.rows = kernels_for(problem.itemsize), height.size
        job.kernel = depthwise_kernels(job.kernels).narrow_stencil if tiling.narrow else depthwise_kernels(job.kernels).stencil
        job.planes_per_sample = 1 if plane.channels else problem.groups
        job.planes = batch.size * job.planes_per_sample
        job.source_sample, job.out_sample, _ = batch.strides
        job.source_group, job.out_group = problem.source_strides.group, problem.output_strides.group
        job.weight_group = problem.weight_strides.group
        job.band, job.planes_per_task = tiling.band_rows, tiling.planes_per_task
        job.bands, job.row_bytes = ceil_div(job.rows, job.band), call.scratch.per_worker
        self.workers, self.scratch_bytes = call.scratch.workers, call.scratch.total

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        cdef Job job = self.job
        cdef Buffer scratch = allocate(self.scratch_bytes)
        job.plane.out, job.plane.source, job.plane.weight = <char*>out, <const char*>source, <const char*>weight
        job.plane.zeros, job.plane.spare = scratch.data, scratch.data + job.row_bytes
        job.plane.bias, job.bias_group = bias_at(bias), bias_stride * job.kernels.itemsize
        with nogil:
            memset(scratch.data, 0, job.row_bytes)
            if job.plane.channels:
                pack_weights(&job, job.plane.spare + self.workers * job.row_bytes)
            run_tasks(convolve_planes, &job, ceil_div(job.planes, job.planes_per_task) * job.bands, self.workers)
        return True
