"""Sums of an operator's values, in the order of docs/numerics.md.

The step here takes any operator and strides. Those of the other reduce_*.pyx are faster on the layouts that they take.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from convdrop._native.kernels cimport ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, push_chunk, slots_needed, start_tree
from convdrop._native.reduce_across cimport sum_across
from convdrop._native.reduce_along cimport sum_along
from convdrop._native.reduce_few cimport sum_few
from convdrop._native.reduction cimport ReducingStep, Reduction, is_constant_along_rows, locate_rows, read_reduction, write_results
from convdrop._native.runtime cimport kTasksPerWorker, run_tasks, workers_for
from convdrop._native.sum_kernels cimport TermKernels, sum_kernels
from convdrop._native.walk cimport Walk, bind, evaluate, extend, kSlots, locate, operator_index, positions


cdef enum:
    kElementsPerWorker = 1 << 15
    kNarrowest = 8  # fewer outputs with long rows are summed one at a time
    kWidest = kSumChunk // kSumLanes // 2  # outputs summed side by side; their lanes and terms share one chunk of scratch


cdef struct Job:
    const Reduction* reduction
    int64_t width, strips, chunks, parts, tree_bytes
    # Set by each run.
    char* data[kSlots]
    char* scratch  # one chunk for each worker
    char* slots
    Tree* trees


cdef void walk_strip(const Job* job, int64_t width, Walk* walk) noexcept nogil:
    """The terms of `width` outputs, side by side, with dense memory as their place."""
    cdef int64_t strides[kSlots]
    cdef int64_t size, dense = job.reduction.kernels.itemsize
    cdef int level
    walk.depth = 0
    for level in range(-1, job.reduction.summed.depth):
        if level < 0:
            size = width
            memcpy(strides, job.reduction.kept.loops[0].stride, sizeof(strides))
        else:
            size = job.reduction.summed.loops[level].size
            memcpy(strides, job.reduction.summed.loops[level].stride, sizeof(strides))
        strides[0] = dense
        extend(walk, job.reduction.operation.slots, size, strides)
        dense *= size


cdef const char* terms(const Job* job, const Walk* walk, char** data, int64_t first, int64_t count, char* scratch) noexcept nogil:
    """Some terms in dense memory: in `scratch`, unless they already lie like that."""
    cdef char* at[kSlots]
    cdef int64_t index[3]
    memcpy(at, data, sizeof(at))
    if job.reduction.operation.kernel == NULL and walk.depth and walk.loops[0].stride[1] == job.reduction.kernels.itemsize:
        if first % walk.loops[0].size + count <= walk.loops[0].size:
            locate(walk, 2, first, at, index)
            return at[1]
    at[0] = <char*>(<size_t>scratch - first * job.reduction.kernels.itemsize)
    evaluate(&job.reduction.operation, walk, at, first, count)
    return scratch


cdef void sum_side_by_side(
    const Job* job, char* totals, const Walk* walk, char** data, int64_t first, int64_t count, int64_t width, char* scratch
) noexcept nogil:
    """One chunk of `width` outputs. A lane that takes no element stays +0, and adding it would change nothing."""
    cdef int64_t itemsize = job.reduction.kernels.itemsize, lane_bytes = width * itemsize, lanes = min(count, kSumLanes)
    cdef int64_t done = 0, part, half = kSumLanes // 2
    cdef char* spare = scratch + kSumLanes * lane_bytes
    memset(scratch, 0, lanes * lane_bytes)
    while done < count:
        part = min(kSumLanes, count - done)
        values = terms(job, walk, data, (first + done) * width, part * width, spare)
        sum_kernels(job.reduction.kernels).accumulate(scratch, values, itemsize, part * width)
        done += part
    while half:
        if lanes > half:
            sum_kernels(job.reduction.kernels).accumulate(scratch, scratch + half * lane_bytes, itemsize, (lanes - half) * width)
            lanes = half
        half //= 2
    memcpy(totals, scratch, lane_bytes)


cdef int64_t locate_strip(const Job* job, int64_t strip, char** data) noexcept nogil:
    """Points `data` to the strip's first output, and returns its width."""
    cdef int64_t first = strip % job.strips * job.width
    locate_rows(job.reduction, <char**>job.data, strip // job.strips, first, data)
    return min(job.width, job.reduction.across - first)


cdef void write_strip(const Job* job, int64_t strip, Tree* trees) noexcept nogil:
    cdef char* data[kSlots]
    cdef int64_t width = locate_strip(job, strip, data)
    write_results(job.reduction, data, merge_trees(trees, job.parts), width)


cdef void sum_as_made(const Job* job, char* total, char** data, int64_t first, int64_t count) noexcept nogil:
    """One chunk of one output, for an operation that `sums`: its terms go into the lanes without being stored."""
    cdef int64_t lanes[kSumLanes]
    cdef char* at[kSlots]
    memset(lanes, 0, sizeof(lanes))
    memcpy(at, data, sizeof(at))
    at[0] = <char*>lanes
    evaluate(&job.reduction.operation, job.reduction.summed, at, first, count)
    sum_kernels(job.reduction.kernels).sum_chunk(total, at[0], kSumLanes)


cdef void sum_part(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Walk walk
    cdef char* data[kSlots]
    cdef int64_t chunk, count, part = task % job.parts, owner = task if job.parts > 1 else worker
    cdef int64_t width = locate_strip(job, task // job.parts, data)
    cdef char* scratch = job.scratch + worker * kSumChunk * job.reduction.kernels.itemsize
    cdef Tree* tree = &job.trees[owner]
    cdef int64_t first = job.chunks * part // job.parts, end = job.chunks * (part + 1) // job.parts
    start_tree(tree, job.reduction.kernels, job.slots + owner * job.tree_bytes, job.width * job.reduction.kernels.itemsize, width)
    if not job.reduction.operation.sums:
        walk_strip(job, width, &walk)
    for chunk in range(first, end):
        count = min(kSumChunk, job.reduction.length - chunk * kSumChunk)
        if job.reduction.operation.sums:
            sum_as_made(job, next_slot(tree), data, chunk * kSumChunk, count)
        elif width == 1:
            values = terms(job, &walk, data, chunk * kSumChunk, count, scratch)
            sum_kernels(job.reduction.kernels).sum_chunk(next_slot(tree), values, count)
        else:
            sum_side_by_side(job, next_slot(tree), &walk, data, chunk * kSumChunk, count, width, scratch)
        push_chunk(tree, chunk)
    if job.parts == 1:
        write_strip(job, task, tree)


cdef void merge_parts(void* shared, int64_t strip, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    write_strip(job, strip, job.trees + strip * job.parts)


cdef class SumStep(ReducingStep):
    cdef Job job
    cdef int64_t strips, owners

    cdef int plan(self, const TermKernels* term) except -1:
        cdef Job* job = &self.job
        cdef Reduction* reduction = &self.reduction
        job.reduction, job.chunks = reduction, ceil_div(reduction.length, kSumChunk)
        cdef bint side_by_side = reduction.length < kSumLanes or (reduction.across >= kNarrowest and outputs_are_closer(reduction))
        job.width = min(reduction.across, kWidest) if side_by_side else 1
        job.strips = ceil_div(reduction.across, job.width)
        if job.width == 1 and term.add and has_long_rows(reduction):
            reduction.operation.kernel, reduction.operation.sums = term.add, True

        cdef int64_t itemsize = reduction.kernels.itemsize
        self.strips = reduction.outer * job.strips
        self.workers = workers_for(positions(reduction.kept) * reduction.length, kElementsPerWorker)
        job.parts = min(job.chunks, ceil_div(kTasksPerWorker * self.workers, self.strips)) if self.workers > 1 else 1
        job.tree_bytes = whole_lines(slots_needed(job.chunks, job.parts) * job.width * itemsize)
        self.owners = self.strips * job.parts if job.parts > 1 else self.workers
        self.scratch_bytes = self.workers * kSumChunk * itemsize + self.owners * (job.tree_bytes + sizeof(Tree))
        return 0

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        bind(&job.reduction.operation, operands, job.data)
        job.scratch, job.slots = scratch, scratch + self.workers * kSumChunk * job.reduction.kernels.itemsize
        job.trees = <Tree*>(job.slots + self.owners * job.tree_bytes)
        run_tasks(sum_part, &job, self.strips * job.parts, self.workers)
        if job.parts > 1:
            run_tasks(merge_parts, &job, self.strips, 1)
        return 0


def prepare(str term, out, tuple shape, operands):
    """Prepares `Backend.sum`, for an operator or "mean"."""
    cdef Reduction reduction
    cdef Walk walks[2]
    read_reduction(&reduction, walks, term, out, out.shape, shape, operands)
    cdef const TermKernels* kernels = &sum_kernels(reduction.kernels).terms[operator_index("copy" if reduction.averages else term)]
    if has_usual_operands(&reduction, kernels):
        special = sum_few(&reduction) or sum_across(&reduction, kernels) or sum_along(&reduction, kernels)
        if special is not None:
            return special
    cdef SumStep step = SumStep.__new__(SumStep)
    step.adopt(&reduction)
    step.plan(kernels)
    return step


cdef bint has_usual_operands(const Reduction* reduction, const TermKernels* term) noexcept:
    """Whether the term has kernels for strips, and each operand that those take as one value for each row is one."""
    cdef int slot
    for slot in range(1, reduction.operation.slots):
        if not (term.dense >> (slot - 1) & 1 or is_constant_along_rows(reduction, slot)):
            return False
    return term.dense != 0


cdef bint has_long_rows(const Reduction* reduction) noexcept:
    """Whether the terms come in rows that are dense or broadcast in each operand, and fill the lanes."""
    cdef int slot
    if not reduction.summed.depth or reduction.summed.loops[0].size < kSumLanes:
        return False
    for slot in range(1, reduction.operation.slots):
        if reduction.summed.loops[0].stride[slot] not in (0, reduction.kernels.itemsize):
            return False
    return True


cdef bint outputs_are_closer(const Reduction* reduction) noexcept:
    """Whether neighbouring outputs read nearer memory than an output's neighbouring terms do."""
    cdef int64_t across = 0, along = 0
    cdef int slot
    for slot in range(1, reduction.operation.slots):
        across += llabs(reduction.kept.loops[0].stride[slot])
        along += llabs(reduction.summed.loops[0].stride[slot])
    return across < along
