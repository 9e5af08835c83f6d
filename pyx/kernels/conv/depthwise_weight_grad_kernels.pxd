from libc.stdint cimport int64_t

from convdrop._native.depthwise_kernels cimport NhwcRow
from convdrop._native.kernels cimport Kernels


cdef extern from "conv/depthwise_weight_grad_kernels.h" namespace "convdrop" nogil:
    struct Ring:
        const char* planes
        char* scratch
        int64_t plane_stride, height, width, strip, rows, end

    struct Planes:
        Ring source, gradient
        const char* zeros
        NhwcRow row
        int64_t stride, padding

    struct DepthwiseWeightGradKernels:
        void (*nhwc_weight_grad)(const NhwcRow*, int64_t, int64_t) noexcept nogil
        void (*planar_weight_grad)(Planes*, int64_t, int64_t) noexcept nogil

    const DepthwiseWeightGradKernels* depthwise_weight_grad_kernels(const Kernels* kernels)
