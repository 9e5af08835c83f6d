from libc.stdint cimport int64_t

from convdrop._native.finish cimport Finish


cdef struct Operands:
    char* out
    const char* source
    const char* weight  # or the packed bytes; in a weight gradient, the output's gradient
    const char* bias
    int64_t bias_stride  # in bytes
    bint is_packed
    const Finish* finish  # or null


cdef class Runner:
    cdef readonly int64_t scratch_bytes, packed_bytes
    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil
    cdef void pack_weights(self, const Operands* operands, char* packed) noexcept nogil
