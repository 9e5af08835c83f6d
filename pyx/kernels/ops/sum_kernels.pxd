from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Operator
from convdrop._native.kernels cimport Kernels


cdef extern from "ops/sum_kernels.h" namespace "convdrop" nogil:
    struct SumKernels:
        Operator* add_terms
        void (*accumulate)(char*, const char*, int64_t, int64_t) noexcept nogil
        void (*sum_chunk)(char*, const char*, int64_t) noexcept nogil

    const SumKernels* sum_kernels(const Kernels* kernels)
