"""A chain of elementwise operators in one pass, on any strides."""

from libc.stdint cimport int64_t

from convdrop._native.chain cimport Chain, read_chain, run_chain_along
from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport kLineGrain, run_tasks, task_share, workers_for
from convdrop._native.step cimport Step
from convdrop._native.walk cimport Layouts, Walk, add_layout, follow_result, positions, start_layouts, stored, walk_in


cdef enum:
    kElementsPerWorker = 1 << 14  # for each link


cdef struct Job:
    const Chain* chain
    const Walk* walk
    char** data
    int64_t count, share


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    run_chain_along(job.chain, job.walk, job.data, task * job.share, min((task + 1) * job.share, job.count))


cdef class ChainStep(Step):
    """Writes the last of `links`, a Chain of protocol.py, to `out`. Value(0) is what `out` holds beforehand."""

    cdef Chain chain
    cdef bytes loops
    cdef const Walk* walk

    def __init__(self, out, links):
        cdef Layouts layouts
        cdef Walk walk
        start_layouts(&layouts, out.shape)
        for array in [out, *read_chain(&self.chain, links, out.dtype)]:
            add_layout(&layouts, array)
        follow_result(&walk, &layouts)
        self.loops = stored(&walk)
        self.walk = walk_in(self.loops)

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = Job(&self.chain, self.walk, operands, positions(self.walk), 0)
        cdef int workers = workers_for(job.count * self.chain.count, kElementsPerWorker)
        job.share = task_share(job.count, workers, kLineGrain)
        run_tasks(run_share, &job, ceil_div(job.count, job.share), workers)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.loops.__sizeof__()
