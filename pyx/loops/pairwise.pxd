from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels


cdef struct Subtree:
    int64_t first, chunks
    char* sums


cdef struct Tree:
    const Kernels* kernels
    char* slots
    int64_t slot_bytes, count  # `count` sums are merged side by side in each slot
    int depth
    Subtree stack[128]


cdef inline char* next_slot(const Tree* tree) noexcept nogil:
    return tree.slots + tree.depth * tree.slot_bytes


cpdef int64_t slots_needed(int64_t chunks, int64_t parts) noexcept nogil
cdef void start_tree(Tree* tree, const Kernels* kernels, char* slots, int64_t slot_bytes, int64_t count) noexcept nogil
cdef void push_chunk(Tree* tree, int64_t chunk) noexcept nogil
cdef char* merge_trees(Tree* trees, int64_t count) noexcept nogil
