# See kernels/ops/rows.h.
from libc.stdint cimport int64_t

from convdrop._native.walk cimport Walk


cdef extern from "ops/rows.h" namespace "convdrop" nogil:
    enum:
        kMaxRowLoops

    enum Rescaling:
        kRescaleSquares
        kRescaleCubes
        kRescalePowers

    cdef cppclass Rows:
        int itemsize, depth
        int64_t count
        int64_t size[kMaxRowLoops]
        int64_t stride[kMaxRowLoops]

    struct PerRow:
        char* first
        int64_t step

    void place_probes(Rows* rows)
    void take_means(const Rows* rows, char* totals, PerRow x, int64_t width)
    void rescale_rows(const Rows* rows, Rescaling kind, const PerRow* strips, int64_t width)


cdef inline void describe_rows(Rows* rows, const Walk* summed, int slot, int itemsize) noexcept nogil:
    cdef int level
    rows.itemsize, rows.depth = itemsize, summed.depth
    for level in range(summed.depth):
        rows.size[level], rows.stride[level] = summed.loops[level].size, summed.loops[level].stride[slot]
    place_probes(rows)
