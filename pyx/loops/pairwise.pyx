"""`merge` of docs/numerics.md, one chunk at a time.

A Tree holds the finished subtrees of a range of chunks. Ranges may start anywhere, so threads can
share the chunks out as they like and still add the same pairs.
"""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.sum_kernels cimport sum_kernels


cpdef int64_t slots_needed(int64_t chunks, int64_t parts) noexcept nogil:
    """For each of `parts` nearly equal ranges. One that starts in mid-tree holds a rising and a falling flank."""
    cdef int64_t levels = 0, longest = min(chunks, ceil_div(chunks, parts) + 1)
    while longest >> levels:
        levels += 1
    return max(1, min(longest, levels if parts == 1 else 2 * levels))


cdef void start_tree(Tree* tree, const Kernels* kernels, char* slots, int64_t slot_bytes, int64_t count) noexcept nogil:
    tree.kernels, tree.slots, tree.slot_bytes, tree.count, tree.depth = kernels, slots, slot_bytes, count, 0


cdef void push(Tree* tree, Subtree right) noexcept nogil:
    cdef Subtree left
    while tree.depth:
        left = tree.stack[tree.depth - 1]
        if left.chunks != right.chunks or left.first & left.chunks:
            break
        sum_kernels(tree.kernels).accumulate(left.sums, right.sums, tree.kernels.itemsize, tree.count)
        right = Subtree(left.first, 2 * left.chunks, left.sums)
        tree.depth -= 1
    tree.stack[tree.depth] = right
    tree.depth += 1


cdef void push_chunk(Tree* tree, int64_t chunk) noexcept nogil:
    """Takes in the sums that were written to next_slot()."""
    push(tree, Subtree(chunk, 1, next_slot(tree)))


cdef char* merge_trees(Tree* trees, int64_t count) noexcept nogil:
    """The total of trees that cover all the chunks, in order."""
    cdef int64_t part
    cdef int level
    for part in range(1, count):
        for level in range(trees[part].depth):
            push(trees, trees[part].stack[level])
    for level in range(trees.depth - 1, 0, -1):
        sum_kernels(trees.kernels).accumulate(trees.stack[level - 1].sums, trees.stack[level].sums, trees.kernels.itemsize, trees.count)
    return trees.stack[0].sums
