"""Loop nests over strided memory, and copies to and from packed layouts."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.kernels cimport Elementwise, Kernels, Loop


cdef struct Transfer:
    const Kernels* kernels
    const Blocked* layout
    const int64_t* strides
    const int64_t* sizes
    bint packing


cdef int read_nest(Nest* nest, int itemsize, tuple shape, tuple out, tuple a, tuple b) except -1:
    """The loops over `shape` in row-major order, from three operands' strides in elements."""
    cdef int axis
    if len(shape) > kMaxRank:
        raise ValueError(f"{len(shape)} axes are more than {kMaxRank}")
    nest.depth = 0
    for axis in range(len(shape) - 1, -1, -1):
        add_loop(nest, shape[axis], <int64_t>out[axis] * itemsize, <int64_t>a[axis] * itemsize, <int64_t>b[axis] * itemsize)
    return 0


cdef int64_t volume(const Nest* nest) noexcept nogil:
    cdef int64_t count = 1
    cdef int level
    for level in range(nest.depth):
        count *= nest.loops[level].size
    return count


cdef void seek(const Nest* nest, int64_t position, Cursor* cursor) noexcept nogil:
    cdef int level, operand
    cursor.offset[0] = cursor.offset[1] = cursor.offset[2] = 0
    for level in range(nest.depth):
        cursor.index[level] = 0
        if position:
            cursor.index[level] = position % nest.loops[level].size
            position //= nest.loops[level].size
            for operand in range(3):
                cursor.offset[operand] += cursor.index[level] * nest.loops[level].stride[operand]


cdef void order_by(Nest* nest, int operand) noexcept nogil:
    """Reorders the loops to follow an operand's memory, and joins those that continue each other."""
    cdef Loop loop
    cdef int level, place, depth = nest.depth
    for level in range(1, depth):
        loop, place = nest.loops[level], level
        while place and llabs(nest.loops[place - 1].stride[operand]) > llabs(loop.stride[operand]):
            nest.loops[place] = nest.loops[place - 1]
            place -= 1
        nest.loops[place] = loop
    nest.depth = 0
    for level in range(depth):
        loop = nest.loops[level]
        add_loop(nest, loop.size, loop.stride[0], loop.stride[1], loop.stride[2])


cdef void pad_loops(Nest* nest) noexcept nogil:
    """Fills the three loops that a kernel runs."""
    cdef int level
    for level in range(nest.depth, 3):
        nest.loops[level].size = 1
        nest.loops[level].stride[0] = nest.loops[level].stride[1] = nest.loops[level].stride[2] = 0


cdef void run_nest(Elementwise kernel, Nest* nest, char* out, const char* a, const char* b) noexcept nogil:
    cdef Cursor cursor
    pad_loops(nest)
    seek(nest, 0, &cursor)
    while True:
        kernel(out + cursor.offset[0], a + cursor.offset[1], b + cursor.offset[2], nest.loops)
        if not advance(nest, 3, &cursor):
            return


cdef void move_inwards(Nest* nest, int operand, int64_t stride, int to) noexcept nogil:
    """Makes the first loop from `to` on in which the operand has this stride the loop at `to`."""
    cdef int level, place
    for level in range(to, nest.depth):
        if nest.loops[level].stride[operand] == stride:
            for place in range(level, to, -1):
                nest.loops[place], nest.loops[place - 1] = nest.loops[place - 1], nest.loops[place]
            return


cdef void copy_nest(const Kernels* kernels, Nest* nest, char* out, const char* source, bint along_source) noexcept nogil:
    """Walks the memory of the source or of the output in order: whichever is not in the cache."""
    order_by(nest, along_source)
    # The output's dense loop goes first. With the source's next to it, the pair is a transpose.
    move_inwards(nest, 0, kernels.itemsize, 0)
    if nest.depth and nest.loops[0].stride[1] != kernels.itemsize:
        move_inwards(nest, 1, kernels.itemsize, 1)
    run_nest(copy_kernels(kernels).pack if along_source else copy_kernels(kernels).copy, nest, out, source, source)


cdef inline void add_transfer_loop(
    const Transfer* transfer, Nest* nest, int64_t size, int64_t packed, int64_t plain
) noexcept nogil:
    cdef Loop* loop = &nest.loops[nest.depth]
    if size > 1:
        loop.size, loop.stride[2] = size, 0
        loop.stride[not transfer.packing], loop.stride[transfer.packing] = packed, plain
        nest.depth += 1


cdef void transfer_from(const Transfer* transfer, int axis, Nest* nest, char* packed, char* plain) noexcept nogil:
    """Adds the loops of `axis` and later axes, then copies. A ragged last block is a copy of its own."""
    cdef Nest ordered
    cdef int level, depth = nest.depth
    if axis == kAxes:
        ordered.depth = depth
        for level in range(depth):
            ordered.loops[level] = nest.loops[depth - 1 - level]
        if transfer.packing:
            copy_nest(transfer.kernels, &ordered, packed, plain, True)
        else:
            copy_nest(transfer.kernels, &ordered, plain, packed, False)
        return
    cdef Blocked blocked = transfer.layout[axis]
    cdef int64_t size = transfer.sizes[axis], stride = transfer.strides[axis]
    cdef int64_t blocks = size if blocked.width == 1 else size // blocked.width
    if blocks:
        add_transfer_loop(transfer, nest, blocks, blocked.outer, stride * blocked.width)
        add_transfer_loop(transfer, nest, blocked.width, blocked.inner, stride)
        transfer_from(transfer, axis + 1, nest, packed, plain)
        nest.depth = depth
    if size > blocks * blocked.width:
        add_transfer_loop(transfer, nest, size - blocks * blocked.width, blocked.inner, stride)
        transfer_from(transfer, axis + 1, nest, packed + blocks * blocked.outer, plain + blocks * blocked.width * stride)
        nest.depth = depth


cdef void pack(
    const Kernels* kernels, char* packed, const Blocked* layout, const char* source, const int64_t* strides, const int64_t* sizes
) noexcept nogil:
    cdef Transfer transfer = Transfer(kernels, layout, strides, sizes, True)
    cdef Nest nest
    nest.depth = 0
    transfer_from(&transfer, 0, &nest, packed, <char*>source)


cdef void unpack(
    const Kernels* kernels, const char* packed, const Blocked* layout, char* out, const int64_t* strides, const int64_t* sizes
) noexcept nogil:
    cdef Transfer transfer = Transfer(kernels, layout, strides, sizes, False)
    cdef Nest nest
    nest.depth = 0
    transfer_from(&transfer, 0, &nest, <char*>packed, out)
