"""The weight gradient of a 3x3 depthwise convolution, within one chunk. See kernels/stencil_sums.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Lookahead, PixelRow, Planes, Ring
from convdrop._native.strided cimport kGroup
from convdrop._native.window cimport Axis


cdef int64_t start_stencil_sums(StencilSums* job, char* room, Lookahead* ahead) noexcept nogil:
    """Completes the job, and returns the bytes of `room` that it takes. With a null `room`, it only counts them."""
    cdef const Axis* axes = job.window.axes
    cdef const int64_t* strips = job.stencil.strips
    cdef int64_t vector = job.kernels.vector_lanes * job.kernels.itemsize
    # Three rows of the source must fit, wherever they lie in the strips.
    cdef int64_t source_rows = max(4, 2 * strips[0]) if strips[0] else 0
    cdef int64_t source_end = job.stencil.zero_row + source_rows * axes[3].source_size * vector
    cdef Planes* planes = &job.planes
    if room:
        memset(room, 0, job.stencil.zero_row)
        planes.source = Ring(
            NULL, room + job.stencil.zero_row, job.window.source_strides[kGroup], axes[2].source_size, axes[3].source_size,
            strips[0], source_rows, 0,
        )
        planes.gradient = Ring(
            NULL, room + source_end, job.gradient_strides[kGroup], axes[2].size, axes[3].size, strips[1], strips[1], 0
        )
        planes.zeros, planes.ahead, job.sample = room, ahead, -1
        planes.stride, planes.top, planes.left = <int>axes[3].stride, <int>axes[2].padding, <int>axes[3].padding
    return source_end + strips[1] * axes[3].size * vector


cdef void add_planes(StencilSums* job, char* sums, int64_t position, int64_t count) noexcept nogil:
    cdef int64_t part, plane = job.window.axes[2].size * job.window.axes[3].size, sample = position // plane, first = position % plane
    cdef Planes* planes = &job.planes
    planes.sums = sums
    while count:
        if job.sample != sample:
            planes.source.planes, planes.source.end = job.source + sample * job.window.source_strides[1], 0
            planes.gradient.planes, planes.gradient.end = job.gradient + sample * job.gradient_strides[1], 0
        part = min(count, plane - first)
        job.kernels.planar_weight_grad(planes, first, first + part)
        job.sample, sample, first, count = sample, sample + 1, 0, count - part


cdef void add_pixel_rows(const StencilSums* job, char* sums, int64_t position, int64_t count) noexcept nogil:
    cdef const Axis* axes = job.window.axes
    cdef const int64_t* source_strides = job.window.source_strides
    cdef int64_t sample, y, x, part, h, source_y
    cdef PixelRow row
    row.source_pixel, row.gradient_pixel, row.sums, row.tap = source_strides[3], job.gradient_strides[3], sums, job.stencil.tap
    row.source_width, row.channels, row.stride, row.padding = axes[3].source_size, job.channels, job.planes.stride, job.planes.left
    while count:
        sample, y, x = position // axes[3].size // axes[2].size, position // axes[3].size % axes[2].size, position % axes[3].size
        part = min(count, axes[3].size - x)
        for h in range(3):
            source_y, row.source[h] = y * row.stride + h - axes[2].padding, job.planes.zeros
            if 0 <= source_y < axes[2].source_size:
                row.source[h] = job.source + sample * source_strides[1] + source_y * source_strides[2]
        row.gradient = job.gradient + sample * job.gradient_strides[1] + y * job.gradient_strides[2]
        job.kernels.stencil_weight_grad(&row, x, x + part)
        position, count = position + part, count - part


cdef void add_stencil_sums(StencilSums* job, char* sums, int64_t position, int64_t count) noexcept nogil:
    """Resumes the chains in `sums` over `count` positions."""
    if job.stencil.strips[0]:
        add_planes(job, sums, position, count)
    else:
        add_pixel_rows(job, sums, position, count)
