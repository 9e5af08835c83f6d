"""A chain of elementwise operators in one pass, on any strides."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convdrop._native.chain cimport Chain, ChainBox, read_chain, run_chain
from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.walk cimport Layouts, Walk, add_layout, follow_result, next_box, positions, start_layouts, stored, walk_in


cdef enum:
    kElementsPerWorker = 1 << 14  # for each link


cdef struct Job:
    const Chain* chain
    const Walk* walk
    char** data
    int64_t count, share


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef ChainBox box
    cdef int64_t first = task * job.share, end = min(first + job.share, job.count)
    cdef int slot, level, slots = 1 + job.chain.arrays
    for slot in range(slots):
        for level in range(3):
            box.stride[slot][level] = job.walk.loops[level].stride[slot] if level < job.walk.depth else 0
    while first < end:
        memcpy(box.data, job.data, slots * sizeof(char*))
        first += next_box(job.walk, slots, first, end - first, box.data, box.size)
        run_chain(job.chain, &box)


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
        job.share = job.count if workers == 1 else ceil_div(job.count, 4 * workers * 64) * 64
        run_tasks(run_share, &job, ceil_div(job.count, job.share), workers)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.loops.__sizeof__()
