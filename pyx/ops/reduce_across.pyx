"""Sums of rows that lie side by side, as the planes of a channels-last image do. Each lane of a vector works on one column.

A row is one column or, in group norm, several. Then each column must be whole chunks, so that no chunk spans two.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convdrop._native.elementwise_kernels cimport Box, kShortestRow
from convdrop._native.kernels cimport ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, start_tree, push_chunk, slots_needed
from convdrop._native.reduction cimport ReducingStep, Reduction, locate_rows, write_results
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Nest, add_loop, copy_nest
from convdrop._native.sum_kernels cimport TermKernels
from convdrop._native.walk cimport Walk, bind, kSlots, positions


cdef enum:
    kElementsPerWorker = 1 << 15
    kLanesBytes = 16 << 10  # what a strip's lanes may take of L1
    kMostColumnsInRow = 128


cdef struct Job:
    const Reduction* reduction
    const TermKernels* term
    int64_t columns  # of a row
    int64_t height, chunks  # of a column
    int64_t unit, units, strips  # a strip is some units of rows, and the last one also takes what is left over
    int64_t pitch  # bytes that hold an element for each column of any strip
    int64_t worker_bytes
    # Set by each run.
    char* data[kSlots]
    char* scratch
    char* chunk_sums  # by outer index, chunk and column; null if each row is one chunk


cdef int64_t locate_strip(const Job* job, int64_t outer, int64_t strip, char** data, int64_t* first) noexcept nogil:
    """Returns how many rows it has."""
    first[0] = job.units * strip // job.strips * job.unit
    locate_rows(job.reduction, <char**>job.data, outer, first[0], data)
    return (job.reduction.across if strip == job.strips - 1 else job.units * (strip + 1) // job.strips * job.unit) - first[0]


cdef inline char* chunk_sums_at(const Job* job, int64_t outer, int64_t chunk, int64_t row) noexcept nogil:
    return job.chunk_sums + ((outer * job.chunks + chunk) * job.reduction.across + row) * job.columns * job.reduction.kernels.itemsize


cdef void sum_chunk(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef char* data[kSlots]
    cdef char* scratch = job.scratch + worker * job.worker_bytes
    cdef int64_t first, chunk = task // job.strips % job.chunks, outer = task // job.strips // job.chunks
    cdef int64_t width = locate_strip(job, outer, task % job.strips, data, &first), itemsize = reduction.kernels.itemsize
    cdef Box box
    cdef Nest nest
    cdef int slot
    box.size[0], box.size[1] = width * job.columns, min(kSumChunk, job.height - chunk * kSumChunk)
    box.data[0] = chunk_sums_at(job, outer, chunk, first) if job.chunk_sums else scratch
    for slot in range(1, reduction.operation.slots):
        box.stride[slot][1] = reduction.summed.loops[0].stride[slot]
        box.data[slot] = data[slot] + chunk * kSumChunk * box.stride[slot][1]
        if not job.term.dense >> (slot - 1) & 1:
            # The kernel wants a row's one value for each of its columns.
            box.data[slot], nest.depth = scratch + slot * job.pitch, 0
            add_loop(&nest, job.columns, itemsize, 0, 0)
            add_loop(&nest, width, job.columns * itemsize, reduction.kept.loops[0].stride[slot], 0)
            copy_nest(reduction.kernels, &nest, box.data[slot], data[slot], False)
    job.term.across(&box, scratch + reduction.operation.slots * job.pitch)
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

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        cdef int64_t strips = positions(self.reduction.kept) // self.reduction.across * job.strips
        bind(&self.reduction.operation, operands, job.data)
        job.scratch = scratch
        if job.chunks * job.columns > 1:
            job.chunk_sums = scratch + self.workers * job.worker_bytes
        run_tasks(sum_chunk, &job, strips * job.chunks, self.workers)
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
    cdef int64_t columns = columns_of_row(reduction, term), itemsize = reduction.kernels.itemsize
    if not columns:
        return None
    cdef AcrossStep step = AcrossStep.__new__(AcrossStep)
    cdef Job* job = &step.job
    step.adopt(reduction)
    job.reduction, job.term, job.columns, job.height = &step.reduction, term, columns, reduction.summed.loops[0].size
    job.chunks = ceil_div(job.height, kSumChunk)
    cdef int64_t rows = positions(reduction.kept), outer = rows // reduction.across, lanes = min(job.height, kSumLanes)
    step.workers = workers_for(rows * reduction.length, kElementsPerWorker)
    job.unit = ceil_div(kShortestRow, columns)
    job.units = reduction.across // job.unit
    cdef int64_t units_in_l1 = max(1, kLanesBytes // (lanes * job.unit * columns * itemsize))
    # The strips are as wide as they can be, and with few of them each worker gets the same number.
    job.strips = ceil_div(job.units, units_in_l1)
    if outer * job.chunks < step.workers:
        job.strips = min(job.units, ceil_div(job.strips, step.workers) * step.workers)
    cdef int64_t widest = (ceil_div(job.units, job.strips) * job.unit + reduction.across % job.unit) * columns
    job.pitch = ceil_div(widest, kShortestRow) * kShortestRow * itemsize
    job.worker_bytes = whole_lines(max(reduction.operation.slots + lanes, slots_needed(job.chunks * columns, 1)) * job.pitch)
    step.scratch_bytes = step.workers * job.worker_bytes
    if job.chunks * columns > 1:
        step.scratch_bytes += rows * columns * job.chunks * itemsize
    return step
