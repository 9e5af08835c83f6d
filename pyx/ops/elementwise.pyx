"""The operators of include/elementwise.h, on any strides."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.walk cimport (
    Layouts, Operation, Walk, bind, evaluate, follow_result, kSlots, positions, read_operation, stored, walk_in,
)


cdef enum:
    kElementsPerWorker = 1 << 14


cdef struct Job:
    const Operation* operation
    const Walk* walk
    char* data[kSlots]
    int64_t count, share


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    evaluate(job.operation, job.walk, job.data, task * job.share, min(job.share, job.count - task * job.share))


cdef class ElementwiseStep(Step):
    """`Backend.elementwise`."""

    cdef Operation operation
    cdef bytes loops
    cdef const Walk* walk

    def __init__(self, str name, dtype, out, operands):
        cdef Layouts layouts
        cdef Walk walk
        read_operation(&self.operation, &layouts, name, dtype, out.shape, out, operands)
        follow_result(&walk, &layouts)
        self.loops = stored(&walk)
        self.walk = walk_in(self.loops)

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job
        job.operation, job.walk, job.count = &self.operation, self.walk, positions(self.walk)
        bind(job.operation, operands, job.data)
        cdef int workers = workers_for(job.count, kElementsPerWorker)
        job.share = job.count if workers == 1 else ceil_div(job.count, 4 * workers * 64) * 64
        run_tasks(run_share, &job, 1 if workers == 1 else ceil_div(job.count, job.share), workers)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.loops.__sizeof__()
