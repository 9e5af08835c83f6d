"""Plain sums of 2, 4 or 8 elements, as in the gradient of upsampling by 2. Lanes span the results."""

from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Box, kShortestRow
from convdrop._native.kernels cimport ceil_div
from convdrop._native.reduction cimport ReducingStep, Reduction
from convdrop._native.runtime cimport kLineGrain, run_tasks, task_share, workers_for
from convdrop._native.step cimport Step
from convdrop._native.sum_kernels cimport kFewTerms, sum_kernels
from convdrop._native.walk cimport inner_strides, locate, next_box, positions


cdef enum:
    kElementsPerWorker = 1 << 15


cdef struct Job:
    const Reduction* reduction
    int64_t offsets[kFewTerms]
    int64_t count, share
    char** data


cdef void sum_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef int64_t first = task * job.share, end = min(first + job.share, job.count)
    cdef Box box
    inner_strides(reduction.kept, 2, box.stride)
    while first < end:
        box.data[0], box.data[1] = job.data[0], job.data[1]
        first += next_box(reduction.kept, 2, first, end - first, box.data, box.size)
        sum_kernels(reduction.kernels).sum_few(&box, job.offsets, reduction.length)


cdef class FewStep(ReducingStep):
    cdef Job job

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.data = operands
        run_tasks(sum_share, &job, ceil_div(job.count, job.share), self.workers)
        return 0


cdef Step sum_few(const Reduction* reduction):
    """None unless neighbouring results read every element, or every second one."""
    cdef const int64_t* apart = &reduction.kept.loops[0].stride[0]
    cdef int64_t term, itemsize = reduction.kernels.itemsize
    if reduction.operation.kernel or reduction.averages or not sum_kernels(reduction.kernels).sum_few:
        return None
    if reduction.length not in (2, 4, 8) or reduction.across < kShortestRow:
        return None
    if apart[0] != itemsize or apart[1] not in (itemsize, 2 * itemsize):
        return None
    cdef FewStep step = FewStep.__new__(FewStep)
    cdef Job* job = &step.job
    cdef char* at[2]
    cdef int64_t index[3]
    step.adopt(reduction)
    for term in range(reduction.length):
        at[0] = at[1] = <char*>job
        locate(reduction.summed, 2, term, at, index)
        job.offsets[term] = at[1] - <char*>job
    job.reduction, job.count = &step.reduction, positions(reduction.kept)
    step.workers = workers_for(job.count * reduction.length, kElementsPerWorker)
    job.share = task_share(job.count, step.workers, kLineGrain)
    return step
