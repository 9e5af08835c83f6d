"""Sums in the order of docs/numerics.md."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from convdrop._native.kernels cimport Kernels, Loop, ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, plant, push_chunk, slots_needed
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for
from convdrop._native.strided cimport (
    Cursor, Nest, add_loop, advance, order_by, pad_loops, read_nest, run_nest, seek, volume,
)


cdef enum:
    kWidest = kSumChunk // kSumLanes  # outputs summed side by side; their lanes fill one chunk's room


cdef struct Job:
    const Kernels* kernels
    Nest kept, summed  # operand 0 is the output, operand 1 the input
    Loop across  # the innermost kept loop, cut into strips of `width`
    int64_t width, strips, length, chunks, parts, tree_bytes
    char* out
    const char* source
    char* rooms
    char* slots
    Tree* trees


cdef void copy_row(const Job* job, char* out, int64_t out_stride, const char* source, int64_t stride, int64_t count) noexcept nogil:
    cdef Nest nest
    nest.depth = 0
    add_loop(&nest, count, out_stride, stride, stride)
    run_nest(job.kernels.copy, &nest, out, source, source)


cdef void sum_along(const Job* job, char* total, const char* source, Cursor* at, int64_t count, char* room) noexcept nogil:
    """One output's chunk, gathered first unless it is dense."""
    cdef const Loop* row = &job.summed.loops[0]
    cdef int64_t itemsize = job.kernels.itemsize, done = 0, skipped = at.index[0] if job.summed.depth else 0, part
    if row.stride[1] == itemsize and skipped + count <= row.size:
        job.kernels.sum_chunk(total, source + at.offset[1], count)
        return
    while done < count:
        part = min(row.size - skipped, count - done)
        copy_row(job, room + done * itemsize, itemsize, source + at.offset[1], row.stride[1], part)
        at.offset[1] -= skipped * row.stride[1]
        done, skipped = done + part, 0
        advance(&job.summed, 1, at)
    job.kernels.sum_chunk(total, room, count)


cdef void sum_across(
    const Job* job, char* totals, const char* source, Cursor* at, int64_t count, int64_t width, char* room
) noexcept nogil:
    """One chunk of `width` outputs. A lane that takes no element stays +0, and adding it would change nothing."""
    cdef int64_t itemsize = job.kernels.itemsize, lane_bytes = width * itemsize, lanes = min(count, kSumLanes)
    cdef int64_t element, half = kSumLanes // 2
    memset(room, 0, lanes * lane_bytes)
    for element in range(count):
        job.kernels.accumulate(room + element % kSumLanes * lane_bytes, source + at.offset[1], job.across.stride[1], width)
        advance(&job.summed, 0, at)
    while half:
        if lanes > half:
            job.kernels.accumulate(room, room + half * lane_bytes, itemsize, (lanes - half) * width)
            lanes = half
        half //= 2
    copy_row(job, totals, itemsize, room, itemsize, width)


cdef int64_t locate(const Job* job, int64_t strip, Cursor* at) noexcept nogil:
    """Points `at` to the strip's first output, and returns its width."""
    cdef int64_t first = strip % job.strips * job.width
    seek(&job.kept, strip // job.strips * job.across.size + first, at)
    return min(job.width, job.across.size - first)


cdef void write_strip(const Job* job, int64_t strip, Tree* trees) noexcept nogil:
    cdef Cursor output
    cdef int64_t width = locate(job, strip, &output)
    copy_row(job, job.out + output.offset[0], job.across.stride[0], merge_trees(trees, job.parts), job.kernels.itemsize, width)


cdef void sum_part(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Cursor output, at
    cdef int64_t chunk, count, part = task % job.parts, owner = task if job.parts > 1 else worker
    cdef int64_t width = locate(job, task // job.parts, &output)
    cdef char* room = job.rooms + worker * kSumChunk * job.kernels.itemsize
    cdef Tree* tree = &job.trees[owner]
    plant(tree, job.kernels, job.slots + owner * job.tree_bytes, job.width * job.kernels.itemsize, width)
    for chunk in range(job.chunks * part // job.parts, job.chunks * (part + 1) // job.parts):
        seek(&job.summed, chunk * kSumChunk, &at)
        count = min(kSumChunk, job.length - chunk * kSumChunk)
        if job.width == 1:
            sum_along(job, next_slot(tree), job.source + output.offset[1], &at, count, room)
        else:
            sum_across(job, next_slot(tree), job.source + output.offset[1], &at, count, width, room)
        push_chunk(tree, chunk)
    if job.parts == 1:
        write_strip(job, task, tree)


def sum(
    int itemsize, tuple kept_shape, size_t out, tuple out_strides, size_t source, tuple kept_strides,
    tuple summed_shape, tuple summed_strides,
):
    """Sums over `summed_shape` for each index of `kept_shape`. Neither may be empty of elements."""
    cdef Job job
    job.kernels, job.out, job.source = kernels_for(itemsize), <char*>out, <const char*>source
    read_nest(&job.kept, itemsize, kept_shape, out_strides, kept_strides, kept_strides)
    read_nest(&job.summed, itemsize, summed_shape, summed_strides, summed_strides, summed_strides)
    order_by(&job.kept, 0)
    pad_loops(&job.kept)
    pad_loops(&job.summed)
    job.across, job.length = job.kept.loops[0], volume(&job.summed)
    job.chunks = ceil_div(job.length, kSumChunk)
    cdef bint rows_are_closer = job.across.size >= 8 and llabs(job.across.stride[1]) < llabs(job.summed.loops[0].stride[1])
    job.width = min(job.across.size, kWidest) if rows_are_closer or job.length < kSumLanes else 1
    job.strips = ceil_div(job.across.size, job.width)

    cdef int64_t strips = volume(&job.kept) // job.across.size * job.strips
    cdef int workers = workers_for(volume(&job.kept) * job.length, 1 << 15)
    job.parts = min(job.chunks, ceil_div(4 * workers, strips)) if workers > 1 else 1
    job.tree_bytes = whole_lines(slots_needed(job.chunks, job.parts) * job.width * itemsize)
    cdef int64_t owners = strips * job.parts if job.parts > 1 else workers
    cdef Buffer scratch = allocate(workers * kSumChunk * itemsize + owners * (job.tree_bytes + sizeof(Tree)))
    job.rooms = scratch.data
    job.slots = job.rooms + workers * kSumChunk * itemsize
    job.trees = <Tree*>(job.slots + owners * job.tree_bytes)
    with nogil:
        run_tasks(sum_part, &job, strips * job.parts, workers)
        if job.parts > 1:
            run_tasks(merge_parts, &job, strips, 1)


cdef void merge_parts(void* shared, int64_t strip, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    write_strip(job, strip, job.trees + strip * job.parts)
