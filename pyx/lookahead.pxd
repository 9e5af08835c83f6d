from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Lookahead


cdef struct Pieces:
    # Room for the list that a Lookahead goes through.
    const char** first
    int64_t capacity


cdef inline void start_looking(Lookahead* ahead, Pieces room) noexcept nogil:
    ahead.next = ahead.end = room.first
    ahead.rate = ahead.credit = 0


cdef void look_at(
    Lookahead* ahead, Pieces room, const char* start, const int64_t* strides, const int64_t* sizes, int64_t steps
) noexcept nogil
