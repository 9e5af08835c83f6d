"""Sums of an operator's values, in the order of docs/numerics.md."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, plant, push_chunk, slots_needed
from convdrop._native.rows cimport Rows, Strip, describe_rows, take_means
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.strided cimport kMaxRank
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport (
    Operation, Walk, evaluate, extend, follow_result, kSlots, locate, operator_index, positions, read_operation,
)


cdef enum:
    kWidest = kSumChunk // kSumLanes // 2  # outputs summed side by side; their lanes and terms share one chunk's room


cdef struct Job:
    const Kernels* kernels
    Operation operation
    Walk kept, summed
    int64_t across  # the size of the innermost kept loop, which is cut into strips of `width`
    int64_t width, strips, length, chunks, parts, tree_bytes
    char* rooms
    char* slots
    Tree* trees
    const Rows* averaged  # null unless the sums become means


cdef void walk_strip(const Job* job, int64_t width, Walk* walk) noexcept nogil:
    """The terms of `width` outputs, side by side, with dense memory as their place."""
    cdef int64_t strides[kSlots]
    cdef int64_t size, dense = job.kernels.itemsize
    cdef int level
    walk.depth = 0
    for level in range(-1, job.summed.depth):
        if level < 0:
            size = width
            memcpy(strides, job.kept.stride[0], sizeof(strides))
        else:
            size = job.summed.size[level]
            memcpy(strides, job.summed.stride[level], sizeof(strides))
        strides[0] = dense
        extend(walk, job.operation.slots, size, strides)
        dense *= size


cdef const char* terms(const Job* job, const Walk* walk, char** data, int64_t first, int64_t count, char* room) noexcept nogil:
    """Some terms in dense memory: in `room`, unless they already lie like that."""
    cdef char* at[kSlots]
    cdef int64_t index[3]
    memcpy(at, data, sizeof(at))
    if job.operation.kernel == NULL and walk.depth and walk.stride[0][1] == job.kernels.itemsize:
        if first % walk.size[0] + count <= walk.size[0]:
            locate(walk, 2, first, at, index)
            return at[1]
    at[0] = <char*>(<size_t>room - first * job.kernels.itemsize)
    evaluate(&job.operation, walk, at, first, count)
    return room


cdef void sum_across(
    const Job* job, char* totals, const Walk* walk, char** data, int64_t first, int64_t count, int64_t width, char* room
) noexcept nogil:
    """One chunk of `width` outputs. A lane that takes no element stays +0, and adding it would change nothing."""
    cdef int64_t itemsize = job.kernels.itemsize, lane_bytes = width * itemsize, lanes = min(count, kSumLanes)
    cdef int64_t done = 0, part, half = kSumLanes // 2
    cdef char* spare = room + kSumLanes * lane_bytes
    memset(room, 0, lanes * lane_bytes)
    while done < count:
        part = min(kSumLanes, count - done)
        sum_kernels(job.kernels).accumulate(room, terms(job, walk, data, (first + done) * width, part * width, spare), itemsize, part * width)
        done += part
    while half:
        if lanes > half:
            sum_kernels(job.kernels).accumulate(room, room + half * lane_bytes, itemsize, (lanes - half) * width)
            lanes = half
        half //= 2
    memcpy(totals, room, lane_bytes)


cdef int64_t locate_strip(const Job* job, int64_t strip, char** data) noexcept nogil:
    """Points `data` to the strip's first output, and returns its width."""
    cdef int64_t first = strip % job.strips * job.width
    cdef int64_t index[3]
    memcpy(data, job.operation.data, sizeof(job.operation.data))
    locate(&job.kept, job.operation.slots, strip // job.strips * job.across + first, data, index)
    return min(job.width, job.across - first)


cdef void write_strip(const Job* job, int64_t strip, Tree* trees) noexcept nogil:
    cdef char* data[kSlots]
    cdef int64_t width = locate_strip(job, strip, data)
    memcpy(data[0], merge_trees(trees, job.parts), width * job.kernels.itemsize)
    if job.averaged:
        take_means(job.averaged, data[0], Strip(data[1], job.kept.stride[0][1]), width)


cdef void add_chunks(
    Tree* tree, const Operation* operation, const Walk* walk, char** data, int64_t length, int64_t first, int64_t end
) noexcept nogil:
    """Some chunks of one sum of `length` terms, for an operation that `sums`."""
    cdef int64_t lanes[kSumLanes]
    cdef char* at[kSlots]
    cdef int64_t chunk
    memcpy(at, data, sizeof(at))
    at[0] = <char*>lanes
    for chunk in range(first, end):
        memset(lanes, 0, sizeof(lanes))
        evaluate(operation, walk, at, chunk * kSumChunk, min(kSumChunk, length - chunk * kSumChunk))
        sum_kernels(tree.kernels).sum_chunk(next_slot(tree), at[0], kSumLanes)
        push_chunk(tree, chunk)


cdef void sum_part(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Walk walk
    cdef char* data[kSlots]
    cdef int64_t chunk, count, part = task % job.parts, owner = task if job.parts > 1 else worker
    cdef int64_t width = locate_strip(job, task // job.parts, data)
    cdef char* room = job.rooms + worker * kSumChunk * job.kernels.itemsize
    cdef Tree* tree = &job.trees[owner]
    cdef int64_t first = job.chunks * part // job.parts, end = job.chunks * (part + 1) // job.parts
    plant(tree, job.kernels, job.slots + owner * job.tree_bytes, job.width * job.kernels.itemsize, width)
    if job.operation.sums:
        add_chunks(tree, &job.operation, &job.summed, data, job.length, first, end)
    else:
        walk_strip(job, width, &walk)
        for chunk in range(first, end):
            count = min(kSumChunk, job.length - chunk * kSumChunk)
            if width == 1:
                sum_kernels(job.kernels).sum_chunk(next_slot(tree), terms(job, &walk, data, chunk * kSumChunk, count, room), count)
            else:
                sum_across(job, next_slot(tree), &walk, data, chunk * kSumChunk, count, width, room)
            push_chunk(tree, chunk)
    if job.parts == 1:
        write_strip(job, task, tree)


cdef void merge_parts(void* shared, int64_t strip, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    write_strip(job, strip, job.trees + strip * job.parts)


cdef int split_loops(Walk* kept, Walk* summed, const Operation* operation, tuple kept_shape, tuple shape) except -1:
    """The loops over the results, in the order of their memory, and over each one's terms, in row-major order."""
    cdef int64_t sizes[kMaxRank]
    cdef int axis
    summed.depth = 0
    for axis in range(len(shape) - 1, -1, -1):
        sizes[axis] = kept_shape[axis]
        if sizes[axis] == 1:
            extend(summed, operation.slots, shape[axis], operation.strides[axis])
    memset(kept.stride[0], 0, sizeof(kept.stride[0]))
    follow_result(kept, operation, len(shape), sizes)
    return 0


def sum(str term, out, tuple shape, operands):
    """`Backend.sum`, for an operator or "mean"."""
    cdef Job job
    cdef Rows rows
    job.kernels = kernels_of(out.dtype)
    job.averaged = NULL
    if term == "mean":
        job.averaged = &rows
        term = "copy"
    read_operation(&job.operation, term, out.dtype, shape, out, operands)
    split_loops(&job.kept, &job.summed, &job.operation, out.shape, shape)
    if job.averaged:
        describe_rows(&rows, &job.summed, 1, job.kernels.itemsize)
    job.across, job.length = job.kept.size[0] if job.kept.depth else 1, positions(&job.summed)
    job.chunks = ceil_div(job.length, kSumChunk)
    cdef bint side_by_side = job.length < kSumLanes or (job.across >= 8 and outputs_are_closer(&job))
    job.width = min(job.across, kWidest) if side_by_side else 1
    job.strips = ceil_div(job.across, job.width)
    if job.width == 1 and sum_kernels(job.kernels).add_terms[operator_index(term)] and has_long_rows(&job):
        job.operation.kernel, job.operation.sums = sum_kernels(job.kernels).add_terms[operator_index(term)], True

    cdef int64_t itemsize = job.kernels.itemsize, strips = positions(&job.kept) // job.across * job.strips
    cdef int workers = workers_for(positions(&job.kept) * job.length, 1 << 15)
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


cdef bint has_long_rows(const Job* job) noexcept:
    """Whether the terms come in rows that are dense or broadcast in each operand, and fill the lanes."""
    cdef int slot
    if not job.summed.depth or job.summed.size[0] < kSumLanes:
        return False
    for slot in range(1, job.operation.slots):
        if job.summed.stride[0][slot] not in (0, job.kernels.itemsize):
            return False
    return True


cdef bint outputs_are_closer(const Job* job) noexcept:
    """Whether neighbouring outputs read nearer memory than an output's neighbouring terms do."""
    cdef int64_t across = 0, along = 0
    cdef int slot
    for slot in range(1, job.operation.slots):
        across += llabs(job.kept.stride[0][slot])
        along += llabs(job.summed.stride[0][slot])
    return across < along
