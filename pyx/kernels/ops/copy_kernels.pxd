from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Elementwise, Kernels


cdef extern from "ops/copy_kernels.h" namespace "convdrop" nogil:
    struct CopyKernels:
        Elementwise pack, copy, gather, scatter, scatter_add
        bint (*all_finite)(const char*, int64_t) noexcept nogil

    const CopyKernels* copy_kernels(const Kernels* kernels)
