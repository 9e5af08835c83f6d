"""Sums of rows that lie side by side, as the planes of a channels-last image do. Each lane of a vector works on one column.

A row is one column or, in group norm, several. Then each column must be whole chunks, so that no chunk spans two.

Threads share out strips of columns. With tall columns they first share out the lanes instead, and so read memory in its order.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, kShortestRow
from convdrop._native.kernels cimport ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, push_chunk, slots_needed, start_tree
from convdrop._native.reduction cimport ReducingStep, Reduction, locate_rows, write_results
from convdrop._native.runtime cimport kTasksPerWorker, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Nest, add_loop, copy_nest
from convdrop._native.sum_kernels cimport TermKernels, sum_kernels
from convdrop._native.walk cimport Walk, bind, kSlots, operator_index, positions


cdef enum:
    kElementsPerWorker = 1 << 15
    kLanesBytes = 16 << 10  # what a strip's lanes may take of L1
    kMostColumnsInRow = 128
    kTall = 8 * kSumLanes  # the height from which the lanes are shared out
    kFewestSharedLanes = 4  # in a task, unless they outgrow kLanesBytes


cdef struct Job:
    const Reduction* reduction
    const TermKernels* term
    int64_t columns  # of a row
    int64_t height, chunks  # of a column
    int64_t unit, units, strips  # a strip is some units of rows, and the last one also takes what is left over
    int64_t pitch  # bytes that hold an element for each column of any strip
    int64_t worker_bytes
    int64_t shared_lanes  # of a task, or 0 unless the lanes are shared out
    # Set by each run.
    char* data[kSlots]
    char* scratch
    char* chunk_sums  # by outer index, chunk and column; null if each row is one chunk
    char* lanes  # by outer index, chunk, lane and column


cdef int COPY = operator_index("copy")


cdef int64_t locate_strip(const Job* job, int64_t outer, int64_t strip, char** data, int64_t* first) noexcept nogil:
    """Returns how many rows it has."""
    first[0] = job.units * strip // job.strips * job.unit
    locate_rows(job.reduction, <char**>job.data, outer, first[0], data)
    return (job.reduction.across if strip == job.strips - 1 else job.units * (strip + 1) // job.strips * job.unit) - first[0]


cdef inline char* chunk_sums_at(const Job* job, int64_t outer, int64_t chunk, int64_t row) noexcept nogil:
    return job.chunk_sums + ((outer * job.chunks + chunk) * job.reduction.across + row) * job.columns * job.reduction.kernels.itemsize


cdef inline int64_t line_bytes(const Job* job) noexcept nogil:
    """Of one element for every column."""
    return job.reduction.across * job.columns * job.reduction.kernels.itemsize


cdef void place_terms(const Job* job, Box* box, char** data, int64_t chunk, int64_t lane, int64_t width, char* scratch) noexcept nogil:
    """Those of `width` rows in one chunk, from a lane's first on."""
    cdef const Reduction* reduction = job.reduction
    cdef int64_t itemsize = reduction.kernels.itemsize, first = chunk * kSumChunk + lane
    cdef Nest nest
    cdef int slot
    box.size[0], box.size[1] = width * job.columns, min(kSumChunk - lane, job.height - first)
    for slot in range(1, reduction.operation.slots):
        box.stride[slot][1] = reduction.summed.loops[0].stride[slot]
        if job.term.dense >> (slot - 1) & 1:
            box.data[slot] = data[slot] + min(first, job.height - 1) * box.stride[slot][1]
            continue
        # The kernel wants a row's one value for each of its columns.
        box.data[slot], nest.depth = scratch + slot * whole_lines(box.size[0] * itemsize), 0
        add_loop(&nest, job.columns, itemsize, 0, 0)
        add_loop(&nest, width, job.columns * itemsize, reduction.kept.loops[0].stride[slot], 0)
        copy_nest(reduction.kernels, &nest, box.data[slot], data[slot], False)


cdef void sum_lanes(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef char* data[kSlots]
    cdef int64_t lane = task * job.shared_lanes
    cdef Box box
    locate_rows(job.reduction, job.data, lane // kSumLanes // job.chunks, 0, data)
    place_terms(
        job, &box, data, lane // kSumLanes % job.chunks, lane % kSumLanes, job.reduction.across, job.scratch + worker * job.worker_bytes
    )
    box.data[0] = job.lanes + lane * line_bytes(job)
    memset(box.data[0], 0, job.shared_lanes * line_bytes(job))
    job.term.some_lanes(&box, job.shared_lanes)


cdef void sum_chunk(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef const TermKernels* term = job.term
    cdef char* data[kSlots]
    cdef char* scratch = job.scratch + worker * job.worker_bytes
    cdef int64_t first, chunk = task // job.strips % job.chunks, outer = task // job.strips // job.chunks
    cdef int64_t width = locate_strip(job, outer, task % job.strips, data, &first)
    cdef Box box
    box.data[0] = chunk_sums_at(job, outer, chunk, first) if job.chunk_sums else scratch
    if job.shared_lanes:
        term = &sum_kernels(reduction.kernels).terms[COPY]
        box.size[0], box.size[1], box.stride[1][1] = width * job.columns, kSumLanes, line_bytes(job)
        box.data[1] = job.lanes + task // job.strips * kSumLanes * line_bytes(job) + first * job.columns * reduction.kernels.itemsize
    else:
        place_terms(job, &box, data, chunk, 0, width, scratch)
    term.across(&box, scratch + reduction.operation.slots * job.pitch)
    if not job.chunk_sums:
        write_results(reduction, data, scratch, width)


cdef void merge_chunks(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef char* data[kSlots]
    cdef const char* sums
    cdef int64_t first, column, chunk, row, outer = task // job.strips, itemsize = job.reduction.kernels.itemsize
    cdef int64_t width = locate_strip(job, outer, task % job.strips, data, &first)
    cdef Tree tree
    start_tree(&tree, job.reduction.kernels, job.scratch + worker * job.worker_bytes, job.pitch, width)
    for column in range(job.columns):
        for chunk in range(job.chunks):
            sums = chunk_sums_at(job, outer, chunk, first) + column * itemsize
            if job.columns == 1:
                memcpy(next_slot(&tree), sums, width * itemsize)
            else:
                for row in range(width):
                    memcpy(next_slot(&tree) + row * itemsize, sums + row * job.columns * itemsize, itemsize)
            push_chunk(&tree, column * job.chunks + chunk)
    write_results(job.reduction, data, merge_trees(&tree, 1), width)


cdef class AcrossStep(ReducingStep):
    cdef Job job
    cdef int64_t lanes  # all that are shared out
    cdef int folding_workers

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        cdef int64_t strips = self.reduction.outer * job.strips
        bind(&self.reduction.operation, operands, job.data)
        job.scratch = scratch
        job.lanes = scratch + self.workers * job.worker_bytes
        if job.chunks * job.columns > 1:
            job.chunk_sums = job.lanes + self.lanes * line_bytes(&job)
        if self.lanes:
            run_tasks(sum_lanes, &job, self.lanes // job.shared_lanes, self.workers)
        run_tasks(sum_chunk, &job, strips * job.chunks, self.folding_workers)
        if job.chunk_sums:
            run_tasks(merge_chunks, &job, strips, 1)
        return 0


cdef int64_t columns_of_row(const Reduction* reduction, const TermKernels* term) noexcept:
    """0 unless the columns lie side by side in every operand that varies along a row."""
    cdef const Walk* summed = reduction.summed
    cdef int64_t itemsize = reduction.kernels.itemsize
    cdef int slot
    if not (summed.depth == 1 or (summed.depth == 2 and summed.loops[0].size % kSumChunk == 0)):
        return 0
    cdef int64_t columns = summed.loops[1].size if summed.depth == 2 else 1
    for slot in range(1, reduction.operation.slots):
        if term.dense >> (slot - 1) & 1:
            if reduction.kept.loops[0].stride[slot] != columns * itemsize or (columns > 1 and summed.loops[1].stride[slot] != itemsize):
                return 0
    return columns if columns <= kMostColumnsInRow and columns * reduction.across >= kShortestRow else 0


cdef Step sum_across(const Reduction* reduction, const TermKernels* term):
    """None unless the rows lie side by side."""
    cdef int64_t even_share, columns = columns_of_row(reduction, term), itemsize = reduction.kernels.itemsize
    if not columns:
        return None
    cdef AcrossStep step = AcrossStep.__new__(AcrossStep)
    cdef Job* job = &step.job
    step.adopt(reduction)
    job.reduction, job.term, job.columns, job.height = &step.reduction, term, columns, reduction.summed.loops[0].size
    job.chunks = ceil_div(job.height, kSumChunk)
    cdef int64_t rows = positions(reduction.kept), outer = reduction.outer, lanes = min(job.height, kSumLanes)
    step.workers = step.folding_workers = workers_for(rows * reduction.length, kElementsPerWorker)
    if job.height >= kTall and line_bytes(job) <= kLanesBytes:
        step.lanes, job.shared_lanes = outer * job.chunks * kSumLanes, kSumLanes
        even_share = max(kFewestSharedLanes, step.lanes // (kTasksPerWorker * step.workers))
        while job.shared_lanes > min(kLanesBytes // line_bytes(job), even_share):
            job.shared_lanes //= 2
        step.folding_workers = min(step.workers, workers_for(step.lanes * reduction.across * columns, kElementsPerWorker))
    job.unit = ceil_div(kShortestRow, columns)
    job.units = reduction.across // job.unit
    cdef int64_t units_in_l1 = max(1, kLanesBytes // (lanes * job.unit * columns * itemsize))
    # The strips are as wide as they can be, and with few of them each worker gets the same number.
    job.strips = ceil_div(job.units, units_in_l1)
    if outer * job.chunks < step.folding_workers:
        job.strips = min(job.units, ceil_div(job.strips, step.folding_workers) * step.folding_workers)
    cdef int64_t widest = (ceil_div(job.units, job.strips) * job.unit + reduction.across % job.unit) * columns
    job.pitch = ceil_div(widest, kShortestRow) * kShortestRow * itemsize
    job.worker_bytes = whole_lines(max(reduction.operation.slots + lanes, slots_needed(job.chunks * columns, 1)) * job.pitch)
    if step.lanes:
        job.worker_bytes = max(job.worker_bytes, reduction.operation.slots * whole_lines(line_bytes(job)))
    step.scratch_bytes = step.workers * job.worker_bytes + step.lanes * line_bytes(job)
    if job.chunks * columns > 1:
        step.scratch_bytes += rows * columns * job.chunks * itemsize
    return step
