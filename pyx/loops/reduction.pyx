"""What the steps that work row by row share.

A row is the elements that one result is made of, and a strip is some neighbouring rows.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from convdrop._native.elementwise_kernels cimport kShortestRow
from convdrop._native.kernels cimport ceil_div
from convdrop._native.rows cimport PerRow, describe_rows, take_means
from convdrop._native.runtime cimport kernels_of
from convdrop._native.strided cimport Nest, add_loop, copy_nest
from convdrop._native.walk cimport Layouts, Walk, extend, follow_result, locate, positions, read_operation, stored, walk_in


cdef enum:
    kLine = 64
    kTileInL2 = 256 << 10


cdef int read_reduction(Reduction* reduction, Walk* walks, str term, out, tuple kept_shape, tuple shape, operands) except -1:
    """Rows span the axes on which `kept_shape` is 1. The reduction points into the two `walks`."""
    cdef Layouts layouts
    cdef int axis
    reduction.kernels, reduction.averages = kernels_of(out.dtype), term == "mean"
    read_operation(&reduction.operation, &layouts, "copy" if reduction.averages else term, out.dtype, shape, out, operands)
    walks[1].depth = 0
    for axis in range(layouts.rank - 1, -1, -1):
        if <int64_t>kept_shape[axis] == 1:
            extend(&walks[1], layouts.slots, layouts.size[axis], layouts.stride[axis])
            layouts.size[axis] = 1
    follow_result(&walks[0], &layouts)
    reduction.kept, reduction.summed = &walks[0], &walks[1]
    reduction.across, reduction.length = walks[0].loops[0].size, positions(&walks[1])
    reduction.outer = positions(&walks[0]) // max(1, reduction.across)
    return 0


cdef class ReducingStep(Step):
    cdef int adopt(self, const Reduction* reduction) except -1:
        """Keeps a copy that points only into this step."""
        self.reduction, self.kept, self.summed = reduction[0], stored(reduction.kept), stored(reduction.summed)
        self.reduction.kept, self.reduction.summed, self.reduction.rows = walk_in(self.kept), walk_in(self.summed), &self.rows
        describe_rows(&self.rows, reduction.summed, 1, reduction.kernels.itemsize)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.kept.__sizeof__() + self.summed.__sizeof__()


cdef void locate_rows(const Reduction* reduction, char** origin, int64_t outer, int64_t first, char** data) noexcept nogil:
    """Points `data` to row `first` of the innermost kept loop, at index `outer` of the others."""
    cdef int64_t index[3]
    cdef int slot
    for slot in range(reduction.operation.slots):
        data[slot] = origin[slot] + first * reduction.kept.loops[0].stride[slot]
    locate(reduction.kept, reduction.operation.slots, outer * reduction.across, data, index)


cdef void write_results(const Reduction* reduction, char** data, char* results, int64_t width) noexcept nogil:
    """From a strip's dense `results`, which it may change. `data` points to its first row."""
    cdef int64_t row, itemsize = reduction.kernels.itemsize, stride = reduction.kept.loops[0].stride[0]
    if reduction.averages:
        take_means(reduction.rows, results, PerRow(data[1], reduction.kept.loops[0].stride[1]), width)
    if stride == itemsize:
        memcpy(data[0], results, width * itemsize)
    else:
        for row in range(width):
            memcpy(data[0] + row * stride, results + row * itemsize, itemsize)


cdef bint has_dense_rows(const Reduction* reduction, int slot) noexcept nogil:
    cdef const Walk* summed = reduction.summed
    return summed.depth == 0 or (summed.depth == 1 and summed.loops[0].stride[slot] == reduction.kernels.itemsize)


cdef bint is_constant_along_rows(const Reduction* reduction, int slot) noexcept nogil:
    cdef int level
    for level in range(reduction.summed.depth):
        if reduction.summed.loops[level].stride[slot]:
            return False
    return True


cdef int64_t strip_width(const Reduction* reduction, int64_t aim_bytes, unsigned staged, int workers) noexcept:
    """The rows of a strip that aims at some size. `staged` has a bit for each slot that goes through `stage_rows`."""
    cdef int64_t row_bytes = reduction.length * reduction.kernels.itemsize, width = max(1, aim_bytes // row_bytes), apart, line
    cdef int slot
    if width > kShortestRow:
        width -= width % kShortestRow
    for slot in range(reduction.operation.slots):
        apart = llabs(reduction.kept.loops[0].stride[slot])
        if staged >> slot & 1 and 0 < apart < row_bytes:
            # The rows are interleaved, so a narrow strip would use only a part of each cache line that it reads.
            line = ceil_div(kLine, apart)
            width = max(width, 2 * line if 2 * line * row_bytes <= kTileInL2 else min(line, kLargestTile // row_bytes))
    return max(1, min(width, kMostStripRows, ceil_div(reduction.across, ceil_div(workers, reduction.outer))))


cdef void stage_rows(const Reduction* reduction, int slot, char* tile, char* first, int64_t width, bint inwards) noexcept nogil:
    """Copies a strip of one slot into or out of a tile, in which its rows are dense and lie end to end."""
    cdef Nest nest
    cdef int64_t size, stride, dense = reduction.kernels.itemsize
    cdef int level
    nest.depth = 0
    for level in range(reduction.summed.depth + 1):
        if level < reduction.summed.depth:
            size, stride = reduction.summed.loops[level].size, reduction.summed.loops[level].stride[slot]
        else:
            size, stride = width, reduction.kept.loops[0].stride[slot]
        add_loop(&nest, size, dense if inwards else stride, stride if inwards else dense, 0)
        dense *= size
    copy_nest(reduction.kernels, &nest, tile if inwards else first, first if inwards else tile, inwards)
