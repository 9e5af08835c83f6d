"""Runs several operators of include/elementwise.h over one tile after another, so that what they pass on stays in L1."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels
from convdrop._native.runtime cimport kernels_of
from convdrop._native.sync cimport thread_scratch
from convdrop._native.walk cimport Walk, inner_strides, kSlots, next_box, operator_index, read_number, run_box


cdef extern from "kernels.h" nogil:
    void prefetch_into_l2 "convdrop::prefetch_line<2>"(const char* base, int64_t offset)


cdef enum:
    kTileBytes = 8 << 10  # long enough to hide the cost of a call, with a few tiles in L1
    kTemporaryBytes = 4 * kTileBytes


cdef struct Temporaries:
    char tiles[kTemporaryBytes]


cdef Link* add_link(Chain* chain, str name, int operands, dtype) except NULL:
    cdef Link* link = &chain.links[chain.count]
    cdef int slot
    link.operation.kernel, link.operation.slots = elementwise_kernels(kernels_of(dtype)).operators[operator_index(name)], 1 + operands
    if link.operation.kernel == NULL or operands > kMaxOperands:
        raise TypeError(f"chain: {name} is not defined on {operands} operands of {dtype}.")
    for slot in range(1 + operands):
        link.operation.itemsize[slot] = chain.itemsize
    chain.count += 1
    return link


cdef int read_link(Chain* chain, str name, tuple operands, dtype, list arrays, int* last_use) except -1:
    """Leaves a place of -1 - k for Value(k)."""
    cdef Link* link = add_link(chain, name, len(operands), dtype)
    cdef int slot, number
    for slot, operand in enumerate(operands, 1):
        if read_number(&link.operation, slot, operand, dtype):
            continue
        if hasattr(operand, "address"):
            if operand.dtype is not dtype:
                raise TypeError(f"chain: {name} has an operand of {operand.dtype}, but the result is {dtype}. Pass one dtype.")
            arrays.append(operand)
            link.place[slot] = len(arrays)
        else:
            number = operand.number
            if not 0 <= number < chain.count:
                raise ValueError(f"chain: link {chain.count} reads Value({number}). Pass the number of an earlier link, or 0.")
            link.place[slot], last_use[number] = -1 - number, chain.count
    return 0


cdef void place_values(Chain* chain, const int* last_use) noexcept:
    """Only the last link writes the result, since until then it may be an operand. The others share temporaries by lifetime."""
    cdef int place_of[kMostLinks + 1]
    cdef int busy_until[kMostLinks]
    cdef int number, slot, temporary
    cdef Link* link
    place_of[0] = 0
    for number in range(1, chain.count + 1):
        link = &chain.links[number - 1]
        for slot in range(1, link.operation.slots):
            if link.place[slot] < 0:
                link.place[slot] = place_of[-1 - link.place[slot]]
        if number < chain.count:
            temporary = 0
            while temporary < chain.temporaries and busy_until[temporary] > number:
                temporary += 1
            chain.temporaries, busy_until[temporary] = max(chain.temporaries, temporary + 1), last_use[number]
            link.place[0] = place_of[number] = kSlots + temporary


cdef list read_chain(Chain* chain, links, dtype):
    cdef list arrays = []
    cdef int last_use[kMostLinks + 1]
    if dtype.kind != "f":
        raise TypeError(f"chain: the result is {dtype}, but a chain computes floats.")
    if not 1 <= len(links) <= kMostLinks:
        raise ValueError(f"chain: {len(links)} links are out of range. Pass from 1 to {kMostLinks}.")
    memset(chain, 0, sizeof(Chain))
    memset(last_use, 0, sizeof(last_use))
    chain.itemsize = dtype.itemsize
    for name, operands in links:
        read_link(chain, name, tuple(operands), dtype, arrays, last_use)
    chain.arrays = len(arrays)
    if chain.arrays > kMostChainOperands:
        raise ValueError(f"chain: {chain.arrays} arrays are too many. Pass at most {kMostChainOperands}.")
    place_values(chain, last_use)
    return arrays


cdef inline int64_t tile_bytes(const Chain* chain) noexcept nogil:
    cdef int64_t most = kTileBytes >> chain.prefetches
    return most if chain.temporaries * most <= kTemporaryBytes else kTemporaryBytes // kMostLinks


cdef inline void prefetch_next_tile(const Chain* chain, const ChainBox* whole, char** data, int64_t size, int index) noexcept nogil:
    """One link's share of the next tile. Memory would be idle while the links that follow the first few compute."""
    cdef int64_t line, lines = size * chain.itemsize // 64
    cdef int slot
    for slot in range(1 + chain.arrays):
        if whole.stride[slot][0] == chain.itemsize:
            for line in range(lines * index // chain.count, lines * (index + 1) // chain.count):
                prefetch_into_l2(data[slot], (lines + line) * 64)


cdef void run_tile(
    const Chain* chain, const ChainBox* whole, char** data, const int64_t* size, char* temporaries, const char* upcoming
) noexcept nogil:
    """`upcoming` is memory that the next tile reads, or null. Links that compute for long prefetch it meanwhile."""
    cdef const Link* link
    cdef Box box
    cdef int64_t dense[3]
    cdef int index, slot, level, place
    dense[0], dense[1], dense[2] = chain.itemsize, chain.itemsize * size[0], chain.itemsize * size[0] * size[1]
    box.size[0], box.size[1], box.size[2], box.prefetch[1] = size[0], size[1], size[2], 0
    for index in range(chain.count):
        link = &chain.links[index]
        for slot in range(link.operation.slots):
            place = link.place[slot]
            if link.operation.is_number[slot]:
                box.data[slot] = <char*>&link.operation.numbers[slot]
                box.stride[slot][0] = box.stride[slot][1] = box.stride[slot][2] = 0
                continue
            box.data[slot] = data[place] if place < kSlots else &temporaries[(place - kSlots) * tile_bytes(chain)]
            for level in range(3):
                box.stride[slot][level] = whole.stride[place][level] if place < kSlots else dense[level]
        box.prefetch[0] = <size_t>upcoming - <size_t>box.data[0] if upcoming else 0
        if chain.prefetches:
            prefetch_next_tile(chain, whole, data, size[0], index)
        run_box(&link.operation, &box)


cdef inline char* locate_tile(const ChainBox* box, int slot, const int64_t* at) noexcept nogil:
    return box.data[slot] + at[0] * box.stride[slot][0] + at[1] * box.stride[slot][1] + at[2] * box.stride[slot][2]


cdef void run_chain(const Chain* chain, const ChainBox* box) noexcept nogil:
    cdef char* temporaries = thread_scratch[Temporaries]().tiles
    cdef char* data[kSlots]
    cdef char* upcoming
    cdef int64_t side[3]
    cdef int64_t size[3]
    cdef int64_t at[3]
    cdef int64_t capacity = tile_bytes(chain) // chain.itemsize
    cdef int slot, level
    for level in range(3):
        if box.size[level] <= 0:
            return
        side[level], at[level] = min(box.size[level], capacity), 0
        capacity //= side[level]
    while at[2] < box.size[2]:
        for level in range(3):
            size[level] = min(side[level], box.size[level] - at[level])
        for slot in range(1 + chain.arrays):
            data[slot] = locate_tile(box, slot, at)
        at[0] += side[0]
        for level in range(2):
            if at[level] >= box.size[level]:
                at[level] = 0
                at[level + 1] += side[level + 1]
        upcoming = locate_tile(box, 1, at) if chain.arrays and at[2] < box.size[2] else NULL
        run_tile(chain, box, data, size, temporaries, upcoming)


cdef void run_chain_along(const Chain* chain, const Walk* walk, char** data, int64_t first, int64_t end) noexcept nogil:
    cdef ChainBox box
    cdef int slots = 1 + chain.arrays
    inner_strides(walk, slots, box.stride)
    while first < end:
        memcpy(box.data, data, slots * sizeof(char*))
        first += next_box(walk, slots, first, end - first, box.data, box.size)
        run_chain(chain, &box)
