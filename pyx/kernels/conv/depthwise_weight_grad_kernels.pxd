from libc.stdint cimport int64_t

from convdrop._native.depthwise_kernels cimport PixelRow
from convdrop._native.kernels cimport Kernels


cdef extern from "conv/depthwise_weight_grad_kernels.h" namespace "convdrop" nogil:
    struct Ring:
        const char* planes
        char* room
        int64_t plane_stride, height, width, strip, rows, end

    struct Planes:
        Ring source, gradient
        const char* zeros
        PixelRow row
        int64_t stride, padding

    struct DepthwiseWeightGradKernels:
        void (*pixel_sums)(const PixelRow*, int64_t, int64_t) noexcept nogil
        void (*planar_weight_grad)(Planes*, int64_t, int64_t) noexcept nogil

    const DepthwiseWeightGradKernels* depthwise_weight_grad_kernels(const Kernels* kernels)
