"""Depthwise convolutions and small square groups with channels last, at stride 1 along a row. See kernels/conv/depthwise_nhwc.h."""

from libc.stdint cimport int64_t

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.depthwise_kernels cimport NhwcRow, choose_kernel_rows, depthwise_kernels, kMaxNhwcGroup
from convdrop._native.finish cimport Finish, finish_box
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Blocked, kAxes, kGroup, pack

MAX_GROUP = kMaxNhwcGroup  # for the planner


cdef struct Job:
    const Kernels* kernels
    NhwcRow row  # the first
    const Finish* finish
    int64_t height, width, rows, rows_per_task, pieces  # a long row is cut into pieces
    int64_t source_sample, source_row, out_sample, out_row, source_height, stride, first_tap, tap_step


cdef void convolve_rows(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef NhwcRow row = job.row
    cdef int64_t top, piece = task % job.pieces, first = task // job.pieces * job.rows_per_task
    cdef int64_t sample = first // job.height, y = first % job.height
    cdef int64_t start = job.width * piece // job.pieces, end = job.width * (piece + 1) // job.pieces
    cdef int64_t[kAxes] place = [0, 0, 0, start, 0, 0]
    cdef int64_t[kAxes] sizes = [1, 1, 1, end - start, row.channels // row.group, row.group]
    for _ in range(min(job.rows - first, job.rows_per_task)):
        top = y * job.stride + job.first_tap
        choose_kernel_rows(&row, top, job.tap_step, job.source_height)
        row.source = job.row.source + (sample * job.source_sample + top * job.source_row)
        row.out = job.row.out + sample * job.out_sample + y * job.out_row
        depthwise_kernels(job.kernels).depthwise_nhwc(&row, start, end)
        place[1], place[2] = sample, y
        finish_box(job.finish, place, sizes, False)
        y += 1
        if y == job.height:
            sample, y = sample + 1, 0


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's DepthwiseNhwc. It skips the padding."""

    cdef Job job
    cdef int workers
    cdef int64_t weight_strides[kAxes]

    def __init__(self, call):
        cdef Job* job = &self.job
        cdef NhwcRow* row = &job.row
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
        self.packed_bytes = call.tiling.packed_bytes

    cdef void pack_weights(self, const Operands* operands, char* packed) noexcept nogil:
        """Each vector of channels gets its bias, then a vector for each step of the chain. The last may overlap the one before."""
        cdef const Kernels* kernels = self.job.kernels
        cdef const NhwcRow* row = &self.job.row
        cdef int64_t size = kernels.itemsize, lanes = kernels.vector_lanes, vector = lanes * size, unit, first
        cdef int64_t bias_stride = operands.bias_stride
        cdef int64_t[kAxes] sizes = [1, row.rows, row.taps, row.group, lanes // row.group, row.group]
        cdef int64_t[kAxes] bias_sizes = [1, 1, 1, 1, lanes // row.group, row.group]
        cdef int64_t[kAxes] bias_strides = [0, 0, 0, 0, row.group * bias_stride, bias_stride]
        cdef int64_t[kAxes] pitches = [0, row.taps * row.group * vector, row.group * vector, vector, row.group * size, size]
        cdef Blocked layout[kAxes]
        cdef const char* weight
        for unit in range(kAxes):
            layout[unit] = Blocked(1, 0, pitches[unit])
        for unit in range(ceil_div(row.channels, lanes)):
            first = min(unit * lanes, row.channels - lanes)
            pack(kernels, packed, layout, operands.bias + first * bias_stride, bias_strides, bias_sizes)
            weight = operands.weight + first // row.group * self.weight_strides[kGroup]
            pack(kernels, packed + vector, layout, weight, self.weight_strides, sizes)
            packed += vector + row.rows * pitches[1]

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef Job job = self.job
        job.row.out, job.row.source, job.row.factors, job.finish = operands.out, operands.source, operands.weight, operands.finish
        if not operands.is_packed:
            self.pack_weights(operands, scratch)
            if not copy_kernels(job.kernels).all_finite(scratch, self.packed_bytes):
                return False
            job.row.factors = scratch
        run_tasks(convolve_rows, &job, ceil_div(job.rows, job.rows_per_task) * job.pieces, self.workers)
        return True
