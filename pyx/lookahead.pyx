"""Lists the memory of a worker's next task, for the micro-kernel to fetch while it works on this one."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Lookahead, ceil_div, kPieceBytes, kPieceCredit
from convdrop._native.strided cimport Cursor, Nest, add_loop, advance, kAxes, order_by, seek


cdef void look_at(
    Lookahead* ahead, Pieces room, const char* start, const int64_t* strides, const int64_t* sizes, int64_t steps
) noexcept nogil:
    """Adds a part of an operand, as far as there is room, and spreads the whole list over `steps` steps of a tile."""
    cdef Nest nest
    cdef Cursor cursor
    cdef int level
    cdef int64_t row = 1
    cdef size_t at, end
    cdef const char** listed = ahead.end
    nest.depth = 0
    for level in range(kAxes):
        if sizes[level] <= 0:
            return
        if strides[level]:
            add_loop(&nest, sizes[level], strides[level], 0, 0)
    order_by(&nest, 0)
    # A row is the inner loops that leave no whole cache line out.
    level = 0
    while level < nest.depth and 0 < nest.loops[level].stride[0] <= row + 64:
        row += (nest.loops[level].size - 1) * nest.loops[level].stride[0]
        level += 1
    if row < kPieceBytes // 2:
        return
    seek(&nest, 0, &cursor)
    while True:
        at = <size_t>start + cursor.offset[0]
        at, end = at - at % 64, at + row
        if listed + ceil_div(end - at, kPieceBytes) > room.first + room.capacity:
            break
        while at + kPieceBytes < end:
            listed[0], listed, at = <const char*>at, listed + 1, at + kPieceBytes
        listed[0], listed = <const char*>(end + 63 - (end + 63) % 64 - kPieceBytes), listed + 1
        if not advance(&nest, level, &cursor):
            break
    ahead.end, ahead.rate = listed, ceil_div((listed - ahead.next) * kPieceCredit, steps)
