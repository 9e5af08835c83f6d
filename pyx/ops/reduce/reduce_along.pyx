"""Sums and extremes whose vectors run along each row, a strip of rows at a time. Rows that are not dense are staged first."""

from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Box, Operator
from convdrop._native.kernels cimport ceil_div, kSumChunk
from convdrop._native.memory cimport whole_lines
from convdrop._native.reduction cimport (
    ReducingStep, Reduction, has_dense_rows, kLargestTile, kMostStripRows, locate_rows, read_reduction, stage_rows, strip_width,
    write_results,
)
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.sum_kernels cimport TermKernels, kMostLevels, sum_kernels
from convdrop._native.walk cimport Walk, bind, kSlots, positions


cdef enum:
    kElementsPerWorker = 1 << 15
    kStripBytes = 16 << 10
    kLongestExtreme = 1 << 16  # threads share out whole rows, so longer ones are better cut into pieces by the caller


cdef struct Job:
    const Reduction* reduction
    Operator kernel
    unsigned staged  # a bit for each slot
    int64_t width, strips, tile_bytes, worker_bytes
    # Set by each run.
    char* data[kSlots]
    char* scratch


cdef void reduce_strip(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef char* data[kSlots]
    cdef char* tile = job.scratch + worker * job.worker_bytes
    cdef int64_t results[kMostStripRows]
    cdef int64_t first = task % job.strips * job.width, width = min(job.width, reduction.across - first)
    cdef Box box
    cdef int slot
    locate_rows(reduction, job.data, task // job.strips, first, data)
    box.data[0], box.size[0], box.size[1] = <char*>results, reduction.length, width
    for slot in range(1, reduction.operation.slots):
        box.data[slot], box.stride[slot][1] = data[slot], reduction.kept.loops[0].stride[slot]
        if job.staged >> slot & 1:
            stage_rows(reduction, slot, tile, data[slot], width, True)
            box.data[slot], box.stride[slot][1] = tile, reduction.length * reduction.kernels.itemsize
            tile += job.tile_bytes
    job.kernel(&box)
    write_results(reduction, data, <char*>results, width)


cdef class AlongStep(ReducingStep):
    cdef Job job

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.scratch = scratch
        bind(&self.reduction.operation, operands, job.data)
        run_tasks(reduce_strip, &job, self.reduction.outer * job.strips, self.workers)
        return 0


cdef Step prepared(const Reduction* reduction, Operator kernel, unsigned staged):
    cdef AlongStep step = AlongStep.__new__(AlongStep)
    cdef Job* job = &step.job
    cdef int slot
    step.adopt(reduction)
    step.workers = workers_for(positions(reduction.kept) * reduction.length, kElementsPerWorker)
    job.reduction, job.kernel, job.staged = &step.reduction, kernel, staged
    job.width = strip_width(reduction, kStripBytes, staged, step.workers)
    job.strips = ceil_div(reduction.across, job.width)
    job.tile_bytes = whole_lines(job.width * reduction.length * reduction.kernels.itemsize)
    for slot in range(reduction.operation.slots):
        job.worker_bytes += job.tile_bytes * (staged >> slot & 1)
    step.workers = min(step.workers, reduction.outer * job.strips)
    step.scratch_bytes = step.workers * job.worker_bytes
    return step


cdef Step sum_along(const Reduction* reduction, const TermKernels* term):
    """None unless the rows are short and dense, or are groups of channels in a channels-last image."""
    cdef const Walk* summed = reduction.summed
    cdef int64_t itemsize = reduction.kernels.itemsize
    cdef unsigned staged = 0
    cdef int slot
    for slot in range(1, reduction.operation.slots):
        if term.dense >> (slot - 1) & 1 and not has_dense_rows(reduction, slot):
            staged |= 1 << slot
    if not staged:
        return prepared(reduction, term.along, 0) if 1 < reduction.length <= kSumChunk and reduction.across > 1 else None
    if summed.depth != 2 or reduction.length * itemsize > kLargestTile or reduction.length >= kSumChunk << kMostLevels:
        return None
    for slot in range(1, reduction.operation.slots):
        if staged >> slot & 1 and summed.loops[1].stride[slot] == itemsize and reduction.across > 1:
            return prepared(reduction, term.along, staged)
    return None


def extreme(bint largest, out, x):
    """Prepares `Backend.extreme`. Only the dtype and the shapes can make it decline."""
    cdef Reduction reduction
    cdef Walk walks[2]
    read_reduction(&reduction, walks, "copy", out, out.shape, x.shape, (x,))
    cdef Operator kernel = sum_kernels(reduction.kernels).maxima if largest else sum_kernels(reduction.kernels).minima
    if kernel == NULL or reduction.length > kLongestExtreme:
        return None
    return prepared(&reduction, kernel, 0 if has_dense_rows(&reduction, 1) else 1 << 1)
