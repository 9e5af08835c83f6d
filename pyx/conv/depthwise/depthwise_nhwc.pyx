"""Depthwise convolutions and small square groups with channels last, at stride 1 along a row. See kernels/conv/depthwise_nhwc.h."""

from libc.stdint cimport int64_t

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.depthwise_kernels cimport PixelRow, choose_kernel_rows, depthwise_kernels, kMaxPixelGroup
from convdrop._native.kernels cimport Kernels, bias_at, ceil_div
from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Blocked, kAxes, pack

MAX_GROUP = kMaxPixelGroup  # for the planner


cdef struct Job:
    const Kernels* kernels
    PixelRow row  # the first
    int64_t height, width, rows, rows_per_task, pieces  # a long row is cut into pieces
    int64_t source_sample, source_row, out_sample, out_row, source_height, stride, first_tap, tap_step


cdef void convolve_rows(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef PixelRow row = job.row
    cdef int64_t top, piece = task % job.pieces, first = task // job.pieces * job.rows_per_task
    cdef int64_t sample = first // job.height, y = first % job.height
    cdef int64_t start = job.width * piece // job.pieces, end = job.width * (piece + 1) // job.pieces
    for _ in range(min(job.rows - first, job.rows_per_task)):
        top = y * job.stride + job.first_tap
        choose_kernel_rows(&row, top, job.tap_step, job.source_height)
        row.source = job.row.source + (sample * job.source_sample + top * job.source_row)
        row.out = job.row.out + sample * job.out_sample + y * job.out_row
        depthwise_kernels(job.kernels).pixels(&row, start, end)
        y += 1
        if y == job.height:
            sample, y = sample + 1, 0


cdef class Runner:
    """Runs a KernelCall of the planner's DepthwiseNhwc. It skips the padding."""

    cdef Job job
    cdef int workers
    cdef int64_t weight_strides[kAxes]
    cdef int64_t scratch_bytes

    def __init__(self, call):
        cdef Job* job = &self.job
        cdef PixelRow* row = &job.row
        problem = call.problem
        _, batch, height, width = problem.axes
        job.kernels, self.weight_strides = kernels_for(problem.itemsize), problem.weight_strides
        job.height, job.width, job.rows, job.source_height = height.size, width.size, batch.size * height.size, height.source_size
        job.stride, job.first_tap, job.tap_step = height.stride, height.offset(0), height.offset(1) - height.offset(0)
        job.source_sample, job.out_sample, _ = batch.strides
        job.source_row, job.out_row, _ = height.strides
        row.source_pixel, row.pixel, _ = width.strides
        row.source_row, row.source_width = job.tap_step * job.source_row, width.source_size
        row.channels = problem.groups * problem.out_channels
        row.rows, row.taps, row.group = height.taps, width.taps, problem.in_channels
        row.first_tap, row.tap_step = width.offset(0), width.offset(1) - width.offset(0)
        job.rows_per_task, job.pieces = call.tiling.rows_per_task, call.tiling.row_pieces
        self.workers, self.scratch_bytes = call.scratch.workers, call.scratch.total

    cdef void pack_weights(self, char* room, const char* weight, const char* bias, int64_t bias_stride) noexcept nogil:
        """Each vector of channels gets its bias, then a vector for each step of the chain. The last may overlap the one before."""
        cdef const Kernels* kernels = self.job.kernels
        cdef const PixelRow* row = &self.job.row
        cdef int64_t size = kernels.itemsize, lanes = kernels.vector_lanes, vector = lanes * size, unit, first
        cdef int64_t[kAxes] sizes = [1, row.rows, row.taps, row.group, lanes // row.group, row.group]
        cdef int64_t[kAxes] bias_sizes = [1, 1, 1, 1, lanes // row.group, row.group]
        cdef int64_t[kAxes] bias_strides = [0, 0, 0, 0, row.group * bias_stride, bias_stride]
        cdef int64_t[kAxes] pitches = [0, row.taps * row.group * vector, row.group * vector, vector, row.group * size, size]
        cdef Blocked layout[kAxes]
        for unit in range(kAxes):
            layout[unit] = Blocked(1, 0, pitches[unit])
        for unit in range(ceil_div(row.channels, lanes)):
            first = min(unit * lanes, row.channels - lanes)
            pack(kernels, room, layout, bias + first * bias_stride, bias_strides, bias_sizes)
            pack(kernels, room + vector, layout, weight + first // row.group * self.weight_strides[4], self.weight_strides, sizes)
            room += vector + row.rows * pitches[1]

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        """False, with nothing written, if a weight or a bias is not finite."""
        cdef Job job = self.job
        cdef Buffer scratch = allocate(self.scratch_bytes)
        cdef bint finite
        job.row.out, job.row.source, job.row.factors = <char*>out, <const char*>source, scratch.data
        with nogil:
            self.pack_weights(scratch.data, <const char*>weight, bias_at(bias), bias_stride * job.kernels.itemsize)
            finite = copy_kernels(job.kernels).all_finite(scratch.data, self.scratch_bytes)
            if finite:
                run_tasks(convolve_rows, &job, ceil_div(job.rows, job.rows_per_task) * job.pieces, self.workers)
        return finite
