# What all families of kernels share.
from libc.stdint cimport int64_t, uint16_t


cdef extern from "kernels.h" namespace "convdrop" nogil:
    enum:
        kSumChunk
        kSumLanes
        kWeightGradChunk

    ctypedef uint16_t LaneMask

    struct Loop:
        int64_t size
        int64_t stride[3]

    ctypedef void (*Elementwise)(char*, const char*, const char*, const Loop*) noexcept nogil

    struct Kernels:
        int itemsize, vector_lanes, mask_registers

    const double kNoBias


cdef extern from "isa/float_mode.h" namespace "convdrop" nogil:
    ctypedef struct FloatMode:
        pass

    FloatMode enter_standard_mode()
    void set_float_mode(FloatMode mode)


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    """For a >= 0 and b > 0."""
    return a if b == 1 else (a + b - 1) // b


cdef inline const char* bias_at(size_t address) noexcept nogil:
    """A call without a bias gives address 0 and stride 0."""
    return <const char*>(address or <size_t>&kNoBias)
