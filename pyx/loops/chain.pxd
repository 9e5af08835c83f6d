from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport kMaxOperands
from convdrop._native.walk cimport Operation, Walk, kSlots


cdef enum:
    kMostLinks = 16
    kMostChainOperands = kSlots - 1


cdef struct Link:
    Operation operation
    # Where each slot that is no number lies: a slot of the ChainBox or, from kSlots on, a temporary.
    int place[kMaxOperands + 1]


cdef struct Chain:
    int count, arrays, temporaries, itemsize
    bint prefetches  # whether the next tile of each dense array is prefetched between the links
    Link links[kMostLinks]


cdef struct ChainBox:
    # Three nested loops, innermost first, with strides in bytes. Slot 0 is the result, and the chain's arrays follow.
    char* data[kSlots]
    int64_t size[3]
    int64_t stride[kSlots][3]


# Appends a link to a chain that started as zeros, and has its itemsize. The caller places the link's slots.
cdef Link* add_link(Chain* chain, str name, int operands, dtype) except NULL

# Fills `chain` from a Chain of protocol.py, and returns its arrays: one for each place in which one stands, which is
# also the order in which a step gets their addresses. The struct holds no pointer to itself, so it may be copied.
cdef list read_chain(Chain* chain, links, dtype)

# Any sizes and strides will do; rows of 16 or more that are dense in the result, and dense or broadcast in the arrays, are
# fastest. Value(0) is what the result holds beforehand. An array is exactly the result, or apart from it. The caller has set
# the standard floating-point mode, as `run_tasks` does.
cdef void run_chain(const Chain* chain, const ChainBox* box) noexcept nogil

# The same for the positions of a walk from `first` up to `end`. `data` points to position 0 of each slot.
cdef void run_chain_along(const Chain* chain, const Walk* walk, char** data, int64_t first, int64_t end) noexcept nogil
