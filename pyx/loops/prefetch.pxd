from libc.stdint cimport int64_t


cdef extern from "conv/prefetch.h" namespace "convdrop" nogil:
    enum:
        kMaxStripes
        kPieceBytes
        kPieceCredit

    struct Stripe:
        const char* row
        int64_t at, last, rows, stride

    struct Prefetch:
        Stripe* next
        Stripe* end
        int64_t pieces, rate, credit
        Stripe stripes[kMaxStripes]


cdef inline void clear_prefetches(Prefetch* prefetch) noexcept nogil:
    prefetch.next = prefetch.end = prefetch.stripes
    prefetch.pieces = prefetch.rate = prefetch.credit = 0


cdef void list_prefetches(
    Prefetch* prefetch, int64_t most_pieces, const char* start, const int64_t* strides, const int64_t* sizes, int64_t steps
) noexcept nogil
