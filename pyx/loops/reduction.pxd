from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels
from convdrop._native.rows cimport Rows
from convdrop._native.step cimport Step
from convdrop._native.walk cimport Operation, Walk


cdef enum:
    kMostStripRows = 256
    kLargestTile = 4 << 20  # bytes of staged rows


cdef struct Reduction:
    const Kernels* kernels
    Operation operation
    const Walk* kept  # over the rows, in the order of the result's memory
    const Walk* summed  # over one row's elements, in row-major order
    int64_t across  # the size of the innermost kept loop, which is what strips are cut from
    int64_t outer  # the positions of the other kept loops
    int64_t length  # of a row
    bint averages  # the sums become means
    const Rows* rows  # of slot 1, once a step has adopted the reduction


cdef class ReducingStep(Step):
    cdef Reduction reduction
    cdef Rows rows
    cdef bytes kept, summed
    cdef int workers
    cdef int adopt(self, const Reduction* reduction) except -1


cdef int read_reduction(Reduction* reduction, Walk* walks, str term, out, tuple kept_shape, tuple shape, operands) except -1
cdef void locate_rows(const Reduction* reduction, char** origin, int64_t outer, int64_t first, char** data) noexcept nogil
cdef void write_results(const Reduction* reduction, char** data, char* results, int64_t width) noexcept nogil
cdef bint has_dense_rows(const Reduction* reduction, int slot) noexcept nogil
cdef bint is_constant_along_rows(const Reduction* reduction, int slot) noexcept nogil
cdef int64_t strip_width(const Reduction* reduction, int64_t aim_bytes, unsigned staged, int workers) noexcept
cdef void stage_rows(const Reduction* reduction, int slot, char* tile, char* first, int64_t width, bint inwards) noexcept nogil
