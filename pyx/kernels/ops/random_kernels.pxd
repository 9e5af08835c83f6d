from libc.stdint cimport int64_t, uint32_t, uint64_t

from convdrop._native.kernels cimport Kernels, Loop


cdef extern from "ops/random_kernels.h" namespace "convdrop" nogil:
    struct PhiloxStream:
        uint64_t seed, call
        uint32_t threshold
        double scale

    struct RandomKernels:
        void (*random_words)(uint32_t*, uint64_t, int64_t, const PhiloxStream*) noexcept nogil
        void (*random_block)(uint32_t*, uint64_t, const PhiloxStream*) noexcept nogil
        void (*dropout_run)(char*, const char*, uint64_t, int64_t, const PhiloxStream*) noexcept nogil
        void (*dropout_select)(char*, const char*, const char*, const Loop*, const PhiloxStream*) noexcept nogil
        void (*draw)(char*, int64_t, int64_t, bint, const PhiloxStream*) noexcept nogil

    const RandomKernels* random_kernels(const Kernels* kernels)
