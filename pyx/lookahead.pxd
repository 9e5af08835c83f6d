from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Lookahead


cdef inline void start_looking(Lookahead* ahead) noexcept nogil:
    ahead.next = ahead.end = ahead.stripes
    ahead.pieces = ahead.rate = ahead.credit = 0


cdef void look_at(
    Lookahead* ahead, int64_t most_pieces, const char* start, const int64_t* strides, const int64_t* sizes, int64_t steps
) noexcept nogil
