from libc.stdint cimport int64_t

from convdrop._native.pairwise cimport Tree
from convdrop._native.walk cimport Program, Walk


cdef void add_chunks(
    Tree* tree, const Program* program, const Walk* walk, char** data, int64_t length, int64_t first, int64_t end
) noexcept nogil
cdef int split_loops(Walk* kept, Walk* summed, const Program* program, tuple kept_shape, tuple shape) except -1
