"""The weight gradients that have kernels of their own, within one chunk. See kernels/stencil_sums.h and kernels/pixel_sums.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Lookahead, PixelRow, Planes, Ring, choose_kernel_rows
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
    cdef int64_t part, top, x = position % axes[3].size, y = position // axes[3].size % axes[2].size
    cdef int64_t sample = position // axes[3].size // axes[2].size
    cdef PixelRow row
    row.source_row, row.source_pixel, row.source_width = axes[2].dilation * source_strides[2], source_strides[3], axes[3].source_size
    row.out, row.pixel, row.tap, row.channels = sums, job.gradient_strides[3], job.stencil.tap, job.channels
    row.rows, row.taps, row.group = axes[2].taps, <int>axes[3].taps, job.stencil.group
    row.stride, row.first_tap, row.tap_step = <int>axes[3].stride, -axes[3].padding, 1
    while count:
        part, top = min(count, axes[3].size - x), y * axes[2].stride - axes[2].padding
        choose_kernel_rows(&row, top, axes[2].dilation, axes[2].source_size)
        row.source = job.source + (sample * source_strides[1] + top * source_strides[2])
        row.factors = job.gradient + sample * job.gradient_strides[1] + y * job.gradient_strides[2]
        job.kernels.pixel_sums(&row, x, x + part)
        x, y, count = 0, y + 1, count - part
        if y == axes[2].size:
            sample, y = sample + 1, 0


cdef void add_stencil_sums(StencilSums* job, char* sums, int64_t position, int64_t count) noexcept nogil:
    """Resumes the chains in `sums` over `count` positions."""
    if job.stencil.strips[0]:
        add_planes(job, sums, position, count)
    else:
        add_pixel_rows(job, sums, position, count)
