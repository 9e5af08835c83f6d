from libc.stdint cimport int64_t

from convdrop._native.pairwise cimport Tree
from convdrop._native.walk cimport Operation, Walk


cdef void add_chunks(
    Tree* tree, const Operation* operation, const Walk* walk, char** data, int64_t length, int64_t first, int64_t end
) noexcept nogil
