"""The operators of include/elementwise.h, on any strides."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.strided cimport kMaxRank
from convdrop._native.walk cimport Operation, Walk, evaluate, follow_result, positions, read_operation


cdef enum:
    kElementsPerWorker = 1 << 14


cdef struct Job:
    Operation operation
    Walk walk
    int64_t count, share


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    evaluate(&job.operation, &job.walk, job.operation.data, task * job.share, min(job.share, job.count - task * job.share))


def apply(str name, dtype, out, operands):
    """`Backend.elementwise`."""
    cdef Job job
    cdef tuple shape = out.shape
    cdef int64_t sizes[kMaxRank]
    cdef int axis, workers
    read_operation(&job.operation, name, dtype, shape, out, operands)
    for axis in range(len(shape)):
        sizes[axis] = shape[axis]
    follow_result(&job.walk, &job.operation, len(shape), sizes)
    job.count = positions(&job.walk)
    workers = workers_for(job.count, kElementsPerWorker)
    job.share = job.count if workers == 1 else ceil_div(job.count, 4 * workers * 64) * 64
    with nogil:
        run_tasks(run_share, &job, ceil_div(job.count, job.share), workers)
