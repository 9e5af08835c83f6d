"""The weight gradients that have kernels of their own, within one chunk.

See kernels/conv/depthwise_nchw_weight_grad.h and kernels/conv/depthwise_nhwc_weight_grad.h.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.depthwise_kernels cimport NhwcRow, choose_kernel_rows
from convdrop._native.depthwise_weight_grad_kernels cimport Planes, Ring, depthwise_weight_grad_kernels
from convdrop._native.prefetch cimport Prefetch
from convdrop._native.strided cimport kGroup
from convdrop._native.window cimport Axis


cdef void start_depthwise_sums(DepthwiseSums* job, char* scratch, Prefetch* ahead) noexcept nogil:
    """Completes the job. With planes, `scratch` takes a row of zeros, the source's ring, and then the gradient's."""
    cdef const Axis* axes = job.window.axes
    cdef const int64_t* strips = job.depthwise.strips
    cdef const int64_t* strides = job.window.source_strides
    cdef int64_t vector = job.kernels.vector_lanes * job.kernels.itemsize, source_row = axes[3].source_size * vector
    cdef int64_t source_end = job.depthwise.zero_row + job.depthwise.ring_rows * source_row
    cdef Planes* planes = &job.planes
    cdef NhwcRow* row = &planes.row
    row.source_row, row.source_pixel, row.source_width = axes[2].dilation * strides[2], strides[3], axes[3].source_size
    row.pixel, row.tap = job.gradient_strides[3], job.depthwise.tap
    row.rows, row.taps, row.group = axes[2].taps, <int>axes[3].taps, job.depthwise.group
    row.stride, row.first_tap, row.tap_step = <int>axes[3].stride, -axes[3].padding, 1
    row.top, row.wrap, row.ahead = 0, job.depthwise.ring_rows - 1, ahead
    planes.stride, planes.padding = axes[2].stride, axes[2].padding
    if job.depthwise.ring_rows:
        memset(scratch, 0, job.depthwise.zero_row)
        planes.source = Ring(
            NULL, scratch + job.depthwise.zero_row, strides[kGroup], axes[2].source_size, axes[3].source_size,
            strips[0], job.depthwise.ring_rows, 0,
        )
        planes.gradient = Ring(
            NULL, scratch + source_end, job.gradient_strides[kGroup], axes[2].size, axes[3].size, strips[1], strips[1], 0
        )
        row.source, row.source_row, row.source_pixel, row.pixel = planes.source.scratch, source_row, vector, vector
        planes.zeros, job.sample = scratch, -1


cdef void add_planes(DepthwiseSums* job, int64_t position, int64_t count) noexcept nogil:
    cdef int64_t part, plane = job.window.axes[2].size * job.window.axes[3].size, sample = position // plane, first = position % plane
    cdef Planes* planes = &job.planes
    while count:
        if job.sample != sample:
            planes.source.planes, planes.source.end = job.source + sample * job.window.source_strides[1], 0
            planes.gradient.planes, planes.gradient.end = job.gradient + sample * job.gradient_strides[1], 0
        part = min(count, plane - first)
        depthwise_weight_grad_kernels(job.kernels).planar_weight_grad(planes, first, first + part)
        job.sample, sample, first, count = sample, sample + 1, 0, count - part


cdef void add_pixel_rows(const DepthwiseSums* job, int64_t position, int64_t count) noexcept nogil:
    cdef const Axis* axes = job.window.axes
    cdef const int64_t* source_strides = job.window.source_strides
    cdef int64_t part, top, x = position % axes[3].size, y = position // axes[3].size % axes[2].size
    cdef int64_t sample = position // axes[3].size // axes[2].size
    cdef NhwcRow row = job.planes.row
    while count:
        part, top = min(count, axes[3].size - x), y * axes[2].stride - axes[2].padding
        choose_kernel_rows(&row, top, axes[2].dilation, axes[2].source_size)
        row.source = job.source + (sample * source_strides[1] + top * source_strides[2])
        row.factors = job.gradient + sample * job.gradient_strides[1] + y * job.gradient_strides[2]
        depthwise_weight_grad_kernels(job.kernels).nhwc_weight_grad(&row, x, x + part)
        x, y, count = 0, y + 1, count - part
        if y == axes[2].size:
            sample, y = sample + 1, 0


cdef void add_depthwise_sums(DepthwiseSums* job, char* sums, int64_t position, int64_t count) noexcept nogil:
    """Resumes the chains in `sums` over `count` positions."""
    job.planes.row.out = sums
    if job.depthwise.ring_rows:
        add_planes(job, position, count)
    else:
        add_pixel_rows(job, position, count)
