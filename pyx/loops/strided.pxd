from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Elementwise, Kernels, Loop


cdef enum:
    kMaxRank = 32
    kAxes = 6  # of a convolution operand: four that are walked or summed, then the group, then the channel
    kGroup = 4
    kChannel = 5


cdef struct Nest:
    # Nested loops over up to three operands, innermost first.
    int depth
    Loop loops[kMaxRank]


cdef struct Cursor:
    int64_t index[kMaxRank]
    int64_t offset[3]


cdef struct Blocked:
    # An axis on which index i lies at byte i % width * inner + i // width * outer.
    int64_t width, inner, outer


cdef inline void add_loop(Nest* nest, int64_t size, int64_t out, int64_t a, int64_t b) noexcept nogil:
    """Adds a loop outside the others, or lengthens the outermost if the strides continue it."""
    cdef Loop* loop = &nest.loops[nest.depth]
    cdef Loop* last
    if size == 1:
        return
    if nest.depth:
        last = loop - 1
        if out == last.size * last.stride[0] and a == last.size * last.stride[1] and b == last.size * last.stride[2]:
            last.size *= size
            return
    loop.size, loop.stride[0], loop.stride[1], loop.stride[2] = size, out, a, b
    nest.depth += 1


cdef inline bint advance(const Nest* nest, int level, Cursor* cursor) noexcept nogil:
    """One step of the loops from `level` outwards. False after the last, with the cursor back at the start."""
    cdef const Loop* loop
    cdef int operand
    while level < nest.depth:
        loop = &nest.loops[level]
        cursor.index[level] += 1
        if cursor.index[level] < loop.size:
            for operand in range(3):
                cursor.offset[operand] += loop.stride[operand]
            return True
        cursor.index[level] = 0
        for operand in range(3):
            cursor.offset[operand] -= (loop.size - 1) * loop.stride[operand]
        level += 1
    return False


cdef int64_t volume(const Nest* nest) noexcept nogil
cdef void seek(const Nest* nest, int64_t position, Cursor* cursor) noexcept nogil
cdef void order_by(Nest* nest, int operand) noexcept nogil
cdef void pad_loops(Nest* nest) noexcept nogil
cdef void run_nest(Elementwise kernel, Nest* nest, char* out, const char* a, const char* b) noexcept nogil
cdef void copy_nest(const Kernels* kernels, Nest* nest, char* out, const char* source, bint along_source) noexcept nogil
cdef void pack(
    const Kernels* kernels, char* packed, const Blocked* layout, const char* source, const int64_t* strides, const int64_t* sizes
) noexcept nogil
cdef void unpack(
    const Kernels* kernels, const char* packed, const Blocked* layout, char* out, const int64_t* strides, const int64_t* sizes
) noexcept nogil
cdef int read_nest(Nest* nest, int itemsize, tuple shape, tuple out, tuple a, tuple b) except -1
