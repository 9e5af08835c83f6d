from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels
from convdrop._native.prefetch cimport Prefetch


cdef extern from "conv/depthwise_kernels.h" namespace "convdrop" nogil:
    enum:
        kMaxPixelGroup

    struct Plane:
        const char* source
        const char* weight
        const char* bias
        char* out
        const char* zeros
        char* spare
        int64_t source_row, out_row, weight_row, source_pixel, out_pixel, weight_column
        int64_t channels, source_rows, source_width, first_row, end_row, steps
        int stride, top, left
        bint transposed, pads_right

    struct PixelRow:
        const char* source
        const char* factors
        char* out
        int64_t source_row, source_pixel, pixel, tap, channels, source_width, rows, first_row, end_row, top, wrap, first_tap, tap_step
        Prefetch* ahead
        int taps, group, stride

    void choose_kernel_rows(PixelRow* row, int64_t top, int64_t step, int64_t height)

    struct DepthwiseKernels:
        void (*stencil)(const Plane*) noexcept nogil
        void (*narrow_stencil)(const Plane*) noexcept nogil
        void (*pixels)(const PixelRow*, int64_t, int64_t) noexcept nogil

    const DepthwiseKernels* depthwise_kernels(const Kernels* kernels)
