from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Box, Operator, kMaxOperands
from convdrop._native.strided cimport kMaxRank


cdef enum:
    kSlots = 12  # a result and its operands: a chain may have more of those than any one operator


cdef struct Operation:
    # An operator and its numbers. Slot 0 is the result, and the operands follow.
    Operator kernel  # null for a plain copy
    bint sums  # the kernel is a term's `add`, and takes its operands as they lie
    int slots
    int itemsize[kMaxOperands + 1]
    bint is_number[kMaxOperands + 1]
    int64_t numbers[kMaxOperands + 1]


cdef struct Layouts:
    # Operands that are broadcast to one shape.
    int rank, slots
    int64_t size[kMaxRank]
    int64_t stride[kMaxRank][kSlots]  # in bytes


cdef struct Level:
    int64_t size
    int64_t stride[kSlots]


cdef struct Walk:
    # Nested loops over some slots, innermost first.
    int depth
    Level loops[kMaxRank + 1]


cdef int operator_index(str name) except -1
cdef int store_number(char* place, value, dtype) except -1
cdef bint read_number(Operation* operation, int slot, operand, dtype) except -1
cdef int start_layouts(Layouts* layouts, tuple shape) except -1
cdef int add_layout(Layouts* layouts, operand) except -1
cdef int read_operation(Operation* operation, Layouts* layouts, str name, dtype, tuple shape, out, operands) except -1
cdef void extend(Walk* walk, int slots, int64_t size, const int64_t* strides) noexcept nogil
cdef void follow_result(Walk* walk, const Layouts* layouts) noexcept nogil
cdef bytes stored(const Walk* walk)
cdef int64_t positions(const Walk* walk) noexcept nogil
cdef void locate(const Walk* walk, int slots, int64_t position, char** data, int64_t* index) noexcept nogil
cdef int64_t next_box(const Walk* walk, int slots, int64_t first, int64_t count, char** data, int64_t* size) noexcept nogil
cdef void run_box(const Operation* operation, const Box* box) noexcept nogil
cdef void evaluate(const Operation* operation, const Walk* walk, char** data, int64_t first, int64_t count) noexcept nogil


cdef inline const Walk* walk_in(bytes storage) noexcept:
    """The inverse of `stored`."""
    return <const Walk*><const char*>storage


cdef inline void inner_strides(const Walk* walk, int slots, int64_t (*strides)[3]) noexcept nogil:
    """Those of the boxes that `next_box` finds."""
    cdef int slot, level
    for slot in range(slots):
        for level in range(3):
            strides[slot][level] = walk.loops[level].stride[slot] if level < walk.depth else 0


cdef inline void bind(const Operation* operation, char** addresses, char** data) noexcept nogil:
    """Points each slot to the next of a step's addresses, or to its number."""
    cdef int slot
    for slot in range(operation.slots):
        if operation.is_number[slot]:
            data[slot] = <char*>&operation.numbers[slot]
        else:
            data[slot] = addresses[0]
            addresses += 1
