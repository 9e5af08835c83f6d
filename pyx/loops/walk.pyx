"""Evaluates an operator of include/elementwise.h over any range of any strided loops."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels, kMaxOperands, kOperatorCount, kOperatorNames, kShortestRow
from convdrop._native.kernels cimport FloatMode, enter_standard_mode, set_float_mode
from convdrop._native.runtime cimport kernels_for, kernels_of
from convdrop._native.strided cimport Nest, add_loop, copy_nest, kMaxRank
from convdrop._native.sync cimport thread_scratch


cdef enum:
    kTile = 1024  # elements that are staged at a time
    kTransposed = 32  # the side of a tile when an operand lies across the result


cdef struct Staging:
    int64_t slots[kMaxOperands + 1][kTile]


cdef dict OPERATORS = {kOperatorNames[index].decode(): index for index in range(kOperatorCount)}


cdef int operator_index(str name) except -1:
    return OPERATORS[name]


cdef int store_number(char* place, value, dtype) except -1:
    cdef FloatMode found
    cdef double real
    cdef float single
    cdef int64_t whole
    cdef uint8_t byte
    if dtype.kind != "f":
        whole = value
        byte = <uint8_t>whole
        memcpy(place, <void*>&byte if dtype.itemsize == 1 else <void*>&whole, dtype.itemsize)
        return 0
    found = enter_standard_mode()
    try:
        real = value
        single = <float>real
        memcpy(place, <void*>&single if dtype.itemsize == 4 else <void*>&real, dtype.itemsize)
    finally:
        set_float_mode(found)
    return 0


cdef bint read_number(Operation* operation, int slot, operand, dtype) except -1:
    """Whether the operand is a Python number. If so, the operation keeps it, rounded to `dtype`."""
    operation.is_number[slot] = isinstance(operand, (float, int))
    if operation.is_number[slot]:
        store_number(<char*>&operation.numbers[slot], operand, dtype)
    return operation.is_number[slot]


cdef int start_layouts(Layouts* layouts, tuple shape) except -1:
    cdef int axis
    if len(shape) > kMaxRank:
        raise ValueError(f"{len(shape)} axes are more than {kMaxRank}")
    layouts.rank, layouts.slots = len(shape), 0
    for axis in range(layouts.rank):
        layouts.size[axis] = shape[axis]
    memset(layouts.stride, 0, layouts.rank * sizeof(layouts.stride[0]))
    return 0


cdef int add_layout(Layouts* layouts, operand) except -1:
    """Gives an array the next slot, and returns its itemsize."""
    cdef tuple sizes = operand.shape, strides = operand.strides
    cdef int axis, added = layouts.rank - len(sizes), itemsize = operand.dtype.itemsize
    if added < 0:
        raise ValueError(f"an operand of shape {sizes} does not broadcast to {layouts.rank} axes")
    for axis in range(added, layouts.rank):
        if <int64_t>sizes[axis - added] != 1:
            layouts.stride[axis][layouts.slots] = <int64_t>strides[axis - added] * itemsize
    layouts.slots += 1
    return itemsize


cdef int read_operation(Operation* operation, Layouts* layouts, str name, dtype, tuple shape, out, operands) except -1:
    """Broadcasts the result and the operands to `shape`."""
    cdef int slot
    operation.kernel = NULL
    operation.sums = False
    if name != "copy":
        operation.kernel = elementwise_kernels(kernels_of(dtype)).operators[operator_index(name)]
    operation.slots = 1 + len(operands)
    if (operation.kernel == NULL and name != "copy") or operation.slots > kMaxOperands + 1 or len(shape) > kMaxRank:
        raise TypeError(f"{name} is not defined on {len(operands)} operands of {dtype} with {len(shape)} axes")
    start_layouts(layouts, shape)
    for slot in range(operation.slots):
        operand = operands[slot - 1] if slot else out
        if read_number(operation, slot, operand, dtype):
            operation.itemsize[slot] = dtype.itemsize
            layouts.slots += 1
        else:
            operation.itemsize[slot] = add_layout(layouts, operand)
    return 0


cdef void extend(Walk* walk, int slots, int64_t size, const int64_t* strides) noexcept nogil:
    """Adds a loop outside the others, or lengthens the outermost if the strides continue it."""
    cdef int slot, last = walk.depth - 1
    cdef bint continues = walk.depth > 0
    if size == 1:
        return
    for slot in range(slots):
        continues = continues and strides[slot] == walk.loops[last].size * walk.loops[last].stride[slot]
        walk.loops[walk.depth].stride[slot] = strides[slot]
    if continues:
        walk.loops[last].size *= size
    else:
        walk.loops[walk.depth].size = size
        walk.depth += 1


cdef void follow_result(Walk* walk, const Layouts* layouts) noexcept nogil:
    """The loops over all the axes, in the order of the result's memory. Without any, loop 0 still has size 1."""
    cdef int order[kMaxRank]
    cdef int axis, place
    for axis in range(layouts.rank):
        place = axis
        while place and llabs(layouts.stride[order[place - 1]][0]) >= llabs(layouts.stride[axis][0]):
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis
    memset(&walk.loops[0], 0, sizeof(Level))
    walk.depth, walk.loops[0].size = 0, 1
    for place in range(layouts.rank):
        extend(walk, layouts.slots, layouts.size[order[place]], layouts.stride[order[place]])


cdef bytes stored(const Walk* walk):
    """A copy without the unused loops, which would be most of a step's size."""
    return PyBytes_FromStringAndSize(<const char*>walk, <const char*>&walk.loops[max(walk.depth, 1)] - <const char*>walk)


cdef int64_t positions(const Walk* walk) noexcept nogil:
    cdef int64_t count = 1
    cdef int level
    for level in range(walk.depth):
        count *= walk.loops[level].size
    return count


cdef void locate(const Walk* walk, int slots, int64_t position, char** data, int64_t* index) noexcept nogil:
    """Moves `data` on to a position, and gives its index in the three innermost loops."""
    cdef int level = 0, slot
    cdef int64_t at
    index[0] = index[1] = index[2] = 0
    while position:
        at, position = position % walk.loops[level].size, position // walk.loops[level].size
        if level < 3:
            index[level] = at
        for slot in range(slots):
            data[slot] += at * walk.loops[level].stride[slot]
        level += 1


cdef void copy_box(int itemsize, const int64_t* size, char* out, const int64_t* to, char* source, const int64_t* of) noexcept nogil:
    cdef Nest nest
    cdef int level
    nest.depth = 0
    for level in range(3):
        add_loop(&nest, size[level], to[level], of[level], 0)
    copy_nest(kernels_for(itemsize), &nest, out, source, False)


cdef inline bint suits_kernel(const Operation* operation, const Box* box, int slot) noexcept nogil:
    return box.stride[slot][0] == operation.itemsize[slot] or (slot > 0 and box.stride[slot][0] == 0)


cdef void run_tile(const Operation* operation, const Box* tile) noexcept nogil:
    """Stages in dense memory whatever the kernel cannot take as it lies. Short rows are joined into one."""
    cdef Staging* staging = thread_scratch[Staging]()
    cdef int64_t dense[kMaxOperands + 1][3]
    cdef Box box = tile[0]
    cdef bint joined = tile.size[0] < kShortestRow, result_is_staged = False
    cdef int64_t count = tile.size[0] * tile.size[1] * tile.size[2], itemsize
    cdef int slot
    for slot in range(operation.slots):
        itemsize = operation.itemsize[slot]
        if joined:
            if slot and not (tile.stride[slot][0] or tile.stride[slot][1] or tile.stride[slot][2]):
                continue
        elif suits_kernel(operation, tile, slot):
            continue
        dense[slot][0], dense[slot][1], dense[slot][2] = itemsize, itemsize * tile.size[0], itemsize * tile.size[0] * tile.size[1]
        box.data[slot] = <char*>staging.slots[slot]
        memcpy(box.stride[slot], dense[slot], sizeof(dense[slot]))
        if count < kShortestRow:
            memset(staging.slots[slot], 0, kShortestRow * 8)
        if slot:
            copy_box(itemsize, tile.size, box.data[slot], dense[slot], tile.data[slot], tile.stride[slot])
        else:
            result_is_staged = True
    if joined:
        box.size[0], box.size[1], box.size[2] = max(count, kShortestRow), 1, 1
    operation.kernel(&box)
    if result_is_staged:
        copy_box(operation.itemsize[0], tile.size, tile.data[0], tile.stride[0], box.data[0], dense[0])


cdef void run_box(const Operation* operation, const Box* box) noexcept nogil:
    cdef bint direct = box.size[0] >= kShortestRow
    cdef int64_t side[3]
    cdef int64_t at[3]
    cdef int slot, level
    if operation.kernel == NULL:
        copy_box(operation.itemsize[0], box.size, box.data[0], box.stride[0], box.data[1], box.stride[1])
        return
    side[1] = 1
    for slot in range(operation.slots):
        if not suits_kernel(operation, box, slot):
            direct = False
            if box.stride[slot][1] == operation.itemsize[slot]:
                side[1] = min(box.size[1], kTransposed)
    if direct or operation.sums:
        operation.kernel(box)
        return
    side[0] = min(box.size[0], kTile // side[1])
    side[1] = min(box.size[1], kTile // side[0])
    side[2] = min(box.size[2], kTile // (side[0] * side[1]))
    cdef Box tile = box[0]
    at[0] = at[1] = at[2] = 0
    while at[2] < box.size[2]:
        for level in range(3):
            tile.size[level] = min(side[level], box.size[level] - at[level])
        for slot in range(operation.slots):
            tile.data[slot] = box.data[slot]
            for level in range(3):
                tile.data[slot] += at[level] * box.stride[slot][level]
        run_tile(operation, &tile)
        at[0] += side[0]
        for level in range(2):
            if at[level] >= box.size[level]:
                at[level] = 0
                at[level + 1] += side[level + 1]


cdef int64_t next_box(const Walk* walk, int slots, int64_t first, int64_t count, char** data, int64_t* size) noexcept nogil:
    """Moves `data` on to position `first`, and finds the largest box there of at most `count` positions. Returns how many."""
    cdef int64_t index[3]
    cdef int64_t taken = 1
    cdef int level
    cdef bint whole = True
    locate(walk, slots, first, data, index)
    for level in range(3):
        whole = whole and level < walk.depth
        size[level] = min(walk.loops[level].size - index[level], count // taken if level else count) if whole else 1
        taken *= size[level]
        whole = whole and size[level] == walk.loops[level].size
    return taken


cdef void evaluate(const Operation* operation, const Walk* walk, char** data, int64_t first, int64_t count) noexcept nogil:
    """`count` positions from `first`, as a few boxes. `data` points to position 0 of each slot."""
    cdef Box box
    cdef int64_t taken
    box.prefetch[0] = box.prefetch[1] = 0
    inner_strides(walk, operation.slots, box.stride)
    while count:
        memcpy(box.data, data, operation.slots * sizeof(char*))
        taken = next_box(walk, operation.slots, first, count, box.data, box.size)
        run_box(operation, &box)
        first, count = first + taken, count - taken
