"""3x3 depthwise convolution and its input gradient, on planes that are dense along their rows. See kernels/stencil.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Kernels, Plane, ceil_div
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for


cdef enum:
    kTaskOutputs = 16384


cdef struct Job:
    const Kernels* kernels
    Plane plane  # the first
    int64_t planes, groups, rows, band, bands, planes_per_task, row_bytes
    int64_t source_sample, source_group, out_sample, out_group, weight_group, bias_group


cdef void convolve_planes(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Plane plane = job.plane
    cdef int64_t index, sample, group, first = task // job.bands * job.planes_per_task
    plane.first_row = task % job.bands * job.band
    plane.end_row = min(job.rows, plane.first_row + job.band)
    plane.spare += worker * job.row_bytes
    for index in range(first, min(job.planes, first + job.planes_per_task)):
        sample, group = index // job.groups, index % job.groups
        plane.source = job.plane.source + sample * job.source_sample + group * job.source_group
        plane.out = job.plane.out + sample * job.out_sample + group * job.out_group
        plane.weight = job.plane.weight + group * job.weight_group
        plane.bias = job.plane.bias + group * job.bias_group
        job.kernels.stencil(&plane)


def fits(problem):
    batch, depth, height, width = problem.axes
    steps, other = sorted((width.size, width.source_size))
    stride = width.stride * width.phases
    return (
        problem.channels == problem.outs == 1
        and batch.size == batch.taps == 1 and depth.pointwise
        and all([(axis.taps, axis.padding, axis.dilation, axis.stride * axis.phases) == (3, 1, 1, stride) for axis in (height, width)])
        and stride <= 2 and other == steps * stride and (other == width.size) == (width.transposed or stride == 1)
        and 1 < problem.vector <= steps and other <= 1 << 16
        and width.strides[0] == width.strides[1] == problem.itemsize
    )


cdef class Plan:
    """For a problem that `fits`."""

    cdef Job job
    cdef int workers
    cdef readonly int64_t workspace

    def __init__(self, problem):
        cdef Job* job = &self.job
        cdef Plane* plane = &job.plane
        _, batch, height, width = problem.axes
        job.kernels, job.groups, job.planes, job.rows = kernels_for(problem.itemsize), problem.groups, batch.size * problem.groups, height.size
        job.source_sample, job.out_sample, _ = batch.strides
        job.source_group, job.out_group, job.weight_group = problem.source_strides[4], problem.position_strides[4], problem.weight_strides[4]
        plane.source_row, plane.out_row, plane.weight_row = height.strides
        plane.weight_column, plane.source_rows, plane.steps = width.strides[2], height.source_size, min(width.size, width.source_size)
        plane.stride, plane.transposed = width.stride * width.phases, width.transposed
        job.band = 4 * max(1, kTaskOutputs // (4 * width.size))
        job.bands, job.planes_per_task = ceil_div(job.rows, job.band), max(1, kTaskOutputs // (height.size * width.size))
        job.row_bytes = whole_lines(max(width.size, width.source_size) * problem.itemsize)
        self.workers = workers_for(problem.positions * problem.groups, kTaskOutputs)
        self.workspace = (1 + self.workers) * job.row_bytes

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        cdef Job job = self.job
        cdef Buffer scratch = allocate(self.workspace)
        job.plane.out, job.plane.source, job.plane.weight = <char*>out, <const char*>source, <const char*>weight
        job.plane.zeros, job.plane.spare = scratch.data, scratch.data + job.row_bytes
        job.plane.bias, job.bias_group = <const char*>(bias or <size_t>scratch.data), bias_stride * job.kernels.itemsize
        with nogil:
            memset(scratch.data, 0, job.row_bytes)
            run_tasks(convolve_planes, &job, ceil_div(job.planes, job.planes_per_task) * job.bands, self.workers)
        return True
