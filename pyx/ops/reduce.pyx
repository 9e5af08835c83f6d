"""Sums of an operator's values, in the order of docs/numerics.md."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, plant, push_chunk, slots_needed
from convdrop._native.rows cimport Rows, Strip, describe_rows, take_means
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport (
    Layouts, Operation, Walk, bind, evaluate, extend, follow_result, kSlots, locate, operator_index, positions, read_operation, stored,
    walk_in,
)


cdef enum:
    kWidest = kSumChunk // kSumLanes // 2  # outputs summed side by side; their lanes and terms share one chunk of scratch


cdef struct Job:
    const Kernels* kernels
    Operation operation
    const Walk* kept
    const Walk* summed
    int64_t across  # the size of the innermost kept loop, which is cut into strips of `width`
    int64_t width, strips, length, chunks, parts, tree_bytes
    const Rows* averaged  # null unless the sums become means
    # Set by each run.
    char* data[kSlots]
    char* scratch  # one chunk for each worker
    char* slots
    Tree* trees


cdef void walk_strip(const Job* job, int64_t width, Walk* walk) noexcept nogil:
    """The terms of `width` outputs, side by side, with dense memory as their place."""
    cdef int64_t strides[kSlots]
    cdef int64_t size, dense = job.kernels.itemsize
    cdef int level
    walk.depth = 0
    for level in range(-1, job.summed.depth):
        if level < 0:
            size = width
            memcpy(strides, job.kept.loops[0].stride, sizeof(strides))
        else:
            size = job.summed.loops[level].size
            memcpy(strides, job.summed.loops[level].stride, sizeof(strides))
        strides[0] = dense
        extend(walk, job.operation.slots, size, strides)
        dense *= size


cdef const char* terms(const Job* job, const Walk* walk, char** data, int64_t first, int64_t count, char* scratch) noexcept nogil:
    """Some terms in dense memory: in `scratch`, unless they already lie like that."""
    cdef char* at[kSlots]
    cdef int64_t index[3]
    memcpy(at, data, sizeof(at))
    if job.operation.kernel == NULL and walk.depth and walk.loops[0].stride[1] == job.kernels.itemsize:
        if first % walk.loops[0].size + count <= walk.loops[0].size:
            locate(walk, 2, first, at, index)
            return at[1]
    at[0] = <char*>(<size_t>scratch - first * job.kernels.itemsize)
    evaluate(&job.operation, walk, at, first, count)
    return scratch


cdef void sum_across(
    const Job* job, char* totals, const Walk* walk, char** data, int64_t first, int64_t count, int64_t width, char* scratch
) noexcept nogil:
    """One chunk of `width` outputs. A lane that takes no element stays +0, and adding it would change nothing."""
    cdef int64_t itemsize = job.kernels.itemsize, lane_bytes = width * itemsize, lanes = min(count, kSumLanes)
    cdef int64_t done = 0, part, half = kSumLanes // 2
    cdef char* spare = scratch + kSumLanes * lane_bytes
    memset(scratch, 0, lanes * lane_bytes)
    while done < count:
        part = min(kSumLanes, count - done)
        values = terms(job, walk, data, (first + done) * width, part * width, spare)
        sum_kernels(job.kernels).accumulate(scratch, values, itemsize, part * width)
        done += part
    while half:
        if lanes > half:
            sum_kernels(job.kernels).accumulate(scratch, scratch + half * lane_bytes, itemsize, (lanes - half) * width)
            lanes = half
        half //= 2
    memcpy(totals, scratch, lane_bytes)


cdef int64_t locate_strip(const Job* job, int64_t strip, char** data) noexcept nogil:
    """Points `data` to the strip's first output, and returns its width."""
    cdef int64_t first = strip % job.strips * job.width
    cdef int64_t index[3]
    memcpy(data, job.data, sizeof(job.data))
    locate(job.kept, job.operation.slots, strip // job.strips * job.across + first, data, index)
    return min(job.width, job.across - first)


cdef void write_strip(const Job* job, int64_t strip, Tree* trees) noexcept nogil:
    cdef char* data[kSlots]
    cdef int64_t width = locate_strip(job, strip, data)
    memcpy(data[0], merge_trees(trees, job.parts), width * job.kernels.itemsize)
    if job.averaged:
        take_means(job.averaged, data[0], Strip(data[1], job.kept.loops[0].stride[1]), width)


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
    cdef char* scratch = job.scratch + worker * kSumChunk * job.kernels.itemsize
    cdef Tree* tree = &job.trees[owner]
    cdef int64_t first = job.chunks * part // job.parts, end = job.chunks * (part + 1) // job.parts
    plant(tree, job.kernels, job.slots + owner * job.tree_bytes, job.width * job.kernels.itemsize, width)
    if job.operation.sums:
        add_chunks(tree, &job.operation, job.summed, data, job.length, first, end)
    else:
        walk_strip(job, width, &walk)
        for chunk in range(first, end):
            count = min(kSumChunk, job.length - chunk * kSumChunk)
            if width == 1:
                sum_kernels(job.kernels).sum_chunk(next_slot(tree), terms(job, &walk, data, chunk * kSumChunk, count, scratch), count)
            else:
                sum_across(job, next_slot(tree), &walk, data, chunk * kSumChunk, count, width, scratch)
            push_chunk(tree, chunk)
    if job.parts == 1:
        write_strip(job, task, tree)


cdef void merge_parts(void* shared, int64_t strip, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    write_strip(job, strip, job.trees + strip * job.parts)


cdef int split_loops(Walk* kept, Walk* summed, Layouts* layouts, tuple kept_shape) except -1:
    """The loops over the results, in the order of their memory, and over each one's terms, in row-major order.

    It leaves `layouts` with the results' shape.
    """
    cdef int axis
    summed.depth = 0
    for axis in range(layouts.rank - 1, -1, -1):
        if <int64_t>kept_shape[axis] == 1:
            extend(summed, layouts.slots, layouts.size[axis], layouts.stride[axis])
            layouts.size[axis] = 1
    follow_result(kept, layouts)
    return 0


cdef class SumStep(Step):
    """`Backend.sum`, for an operator or "mean"."""

    cdef Job job
    cdef Rows rows
    cdef bytes kept, summed
    cdef int64_t strips, owners
    cdef int workers

    def __init__(self, str term, out, tuple shape, operands):
        cdef Job* job = &self.job
        cdef Layouts layouts
        cdef Walk kept, summed
        job.kernels = kernels_of(out.dtype)
        if term == "mean":
            job.averaged = &self.rows
            term = "copy"
        read_operation(&job.operation, &layouts, term, out.dtype, shape, out, operands)
        split_loops(&kept, &summed, &layouts, out.shape)
        self.kept, self.summed = stored(&kept), stored(&summed)
        job.kept, job.summed = walk_in(self.kept), walk_in(self.summed)
        if job.averaged:
            describe_rows(&self.rows, job.summed, 1, job.kernels.itemsize)
        job.across, job.length = job.kept.loops[0].size, positions(job.summed)
        job.chunks = ceil_div(job.length, kSumChunk)
        cdef bint side_by_side = job.length < kSumLanes or (job.across >= 8 and outputs_are_closer(job))
        job.width = min(job.across, kWidest) if side_by_side else 1
        job.strips = ceil_div(job.across, job.width)
        if job.width == 1 and sum_kernels(job.kernels).add_terms[operator_index(term)] and has_long_rows(job):
            job.operation.kernel, job.operation.sums = sum_kernels(job.kernels).add_terms[operator_index(term)], True

        cdef int64_t itemsize = job.kernels.itemsize
        self.strips = positions(job.kept) // job.across * job.strips
        self.workers = workers_for(positions(job.kept) * job.length, 1 << 15)
        job.parts = min(job.chunks, ceil_div(4 * self.workers, self.strips)) if self.workers > 1 else 1
        job.tree_bytes = whole_lines(slots_needed(job.chunks, job.parts) * job.width * itemsize)
        self.owners = self.strips * job.parts if job.parts > 1 else self.workers
        self.scratch_bytes = self.workers * kSumChunk * itemsize + self.owners * (job.tree_bytes + sizeof(Tree))

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        bind(&job.operation, operands, job.data)
        job.scratch, job.slots = scratch, scratch + self.workers * kSumChunk * job.kernels.itemsize
        job.trees = <Tree*>(job.slots + self.owners * job.tree_bytes)
        run_tasks(sum_part, &job, self.strips * job.parts, self.workers)
        if job.parts > 1:
            run_tasks(merge_parts, &job, self.strips, 1)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.kept.__sizeof__() + self.summed.__sizeof__()


cdef bint has_long_rows(const Job* job) noexcept:
    """Whether the terms come in rows that are dense or broadcast in each operand, and fill the lanes."""
    cdef int slot
    if not job.summed.depth or job.summed.loops[0].size < kSumLanes:
        return False
    for slot in range(1, job.operation.slots):
        if job.summed.loops[0].stride[slot] not in (0, job.kernels.itemsize):
            return False
    return True


cdef bint outputs_are_closer(const Job* job) noexcept:
    """Whether neighbouring outputs read nearer memory than an output's neighbouring terms do."""
    cdef int64_t across = 0, along = 0
    cdef int slot
    for slot in range(1, job.operation.slots):
        across += llabs(job.kept.loops[0].stride[slot])
        along += llabs(job.summed.loops[0].stride[slot])
    return across < along
