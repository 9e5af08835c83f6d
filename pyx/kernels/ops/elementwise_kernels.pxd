from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels


cdef extern from "ops/elementwise_kernels.h" namespace "convdrop" nogil:
    enum:
        kMaxOperands
        kOperatorCount
        kShortestRow

    const char** kOperatorNames

    struct Box:
        char* data[kMaxOperands + 1]
        int64_t size[3]
        int64_t stride[kMaxOperands + 1][3]
        int64_t prefetch[2]

    ctypedef void (*Operator)(const Box*) noexcept nogil

    struct ElementwiseKernels:
        Operator* operators

    const ElementwiseKernels* elementwise_kernels(const Kernels* kernels)
