"""Lists the memory of a worker's next task, for the micro-kernel to prefetch while it works on this one."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Loop, ceil_div
from convdrop._native.strided cimport Cursor, Nest, add_loop, advance, kAxes, order_by, seek


cdef void list_prefetches(
    Prefetch* prefetch, int64_t most_pieces, const char* start, const int64_t* strides, const int64_t* sizes, int64_t steps
) noexcept nogil:
    """Adds a part of an operand, as far as the list has space, and spreads the whole list over `steps` steps of a tile."""
    cdef Nest nest
    cdef Cursor cursor
    cdef Loop rows
    cdef int level, first = 0
    cdef int64_t count, row = 1, lead = <size_t>start % 64
    nest.depth = 0
    for level in range(kAxes):
        if sizes[level] <= 0:
            return
        if strides[level]:
            add_loop(&nest, sizes[level], strides[level], 0, 0)
    order_by(&nest, 0)
    # A row is the inner loops that leave no whole cache line out.
    while first < nest.depth and 0 < nest.loops[first].stride[0] <= row + 64:
        row += (nest.loops[first].size - 1) * nest.loops[first].stride[0]
        first += 1
    if row < kPieceBytes // 2:
        return
    # A stripe takes the longest of the other loops.
    rows.size, rows.stride[0], rows.stride[1], rows.stride[2] = 1, 0, 0, 0
    for level in range(first, nest.depth):
        if nest.loops[level].stride[0] % 64:
            lead = 63  # rows start anywhere in a line
        if nest.loops[level].size > rows.size:
            rows, nest.loops[level] = nest.loops[level], rows
    cdef int64_t last = max(0, (lead + row - 1) // 64 * 64 + 64 - kPieceBytes), pieces = 1 + ceil_div(last, kPieceBytes)
    seek(&nest, 0, &cursor)
    while prefetch.end != prefetch.stripes + kMaxStripes and prefetch.pieces + pieces <= most_pieces:
        count = min(rows.size, (most_pieces - prefetch.pieces) // pieces)
        prefetch.end[0] = Stripe(start + cursor.offset[0], 0, last, count, rows.stride[0])
        prefetch.end, prefetch.pieces = prefetch.end + 1, prefetch.pieces + count * pieces
        if not advance(&nest, first, &cursor):
            break
    prefetch.rate = ceil_div(prefetch.pieces * kPieceCredit, steps)
