from libc.stdint cimport int64_t

from convdrop._native.pairwise cimport Tree
from convdrop._native.walk cimport Layouts, Operation, Walk


cdef void add_chunks(
    Tree* tree, const Operation* operation, const Walk* walk, char** data, int64_t length, int64_t first, int64_t end
) noexcept nogil
cdef int split_loops(Walk* kept, Walk* summed, Layouts* layouts, tuple kept_shape) except -1
