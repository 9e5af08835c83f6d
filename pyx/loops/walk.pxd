from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Operator, kMaxOperands
from convdrop._native.strided cimport kMaxRank


cdef enum:
    kSlots = kMaxOperands + 1


cdef struct Operation:
    # An operator and its data. Slot 0 is the result, and the operands follow.
    Operator kernel  # null for a plain copy
    bint sums  # the kernel is one of `add_terms`, and takes its operands as they lie
    int64_t ahead[2]  # as in a Box
    int slots
    int itemsize[kSlots]
    char* data[kSlots]
    int64_t numbers[kSlots]  # room for the operands that are numbers
    int64_t strides[kMaxRank][kSlots]  # in bytes, by axis


cdef struct Walk:
    # Nested loops over an operation's slots, innermost first.
    int depth
    int64_t size[kMaxRank + 1]
    int64_t stride[kMaxRank + 1][kSlots]


cdef int operator_index(str name) except -1
cdef int store_number(char* room, value, dtype) except -1
cdef int read_operation(Operation* operation, str name, dtype, tuple shape, out, operands) except -1
cdef void extend(Walk* walk, int slots, int64_t size, const int64_t* strides) noexcept nogil
cdef void follow_result(Walk* walk, const Operation* operation, int rank, const int64_t* sizes) noexcept nogil
cdef int64_t positions(const Walk* walk) noexcept nogil
cdef void locate(const Walk* walk, int slots, int64_t position, char** data, int64_t* index) noexcept nogil
cdef void evaluate(const Operation* operation, const Walk* walk, char** data, int64_t first, int64_t count) noexcept nogil
