"""The operators of include/elementwise.h, on any strides."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport ceil_div
from convdrop._native.runtime cimport kLineGrain, kTasksPerWorker, kernels_for, run_tasks, task_share, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Nest, add_loop, copy_nest
from convdrop._native.walk cimport (
    Layouts, Level, Operation, Walk, bind, evaluate, follow_result, kSlots, positions, read_operation, stored, walk_in,
)


cdef enum:
    kElementsPerWorker = 1 << 14


cdef struct Job:
    const Operation* operation
    const Walk* walk
    char* data[kSlots]
    int64_t count, share
    int level  # the loop that `copy_slice` cuts


cdef void run_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    evaluate(job.operation, job.walk, job.data, task * job.share, min(job.share, job.count - task * job.share))


cdef void copy_slice(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Level* loop
    cdef Nest nest
    cdef int64_t first = task * job.share
    cdef int level
    nest.depth = 0
    for level in range(job.walk.depth):
        loop = &job.walk.loops[level]
        add_loop(&nest, min(job.share, loop.size - first) if level == job.level else loop.size, loop.stride[0], loop.stride[1], 0)
    loop = &job.walk.loops[job.level]
    copy_nest(
        kernels_for(job.operation.itemsize[0]), &nest, job.data[0] + first * loop.stride[0], job.data[1] + first * loop.stride[1], False
    )


cdef void copy_in_slices(Job* job, int workers) noexcept nogil:
    """A copy kernel gets all the loops at once, since a range of positions could leave it too few rows to transpose.

    The loop that is cut is the outermost that gives each task enough iterations, or else the longest.
    """
    cdef const Level* loops = &job.walk.loops[0]
    cdef int64_t grain, tasks = 1 if workers == 1 else kTasksPerWorker * workers
    cdef int level, itemsize = job.operation.itemsize[0]
    job.level = 0
    for level in range(job.walk.depth - 1, -1, -1):
        if loops[level].size >= loops[job.level].size:
            job.level = level
        if loops[level].size >= tasks * grain_of(&loops[level], itemsize):
            job.level = level
            break
    grain = grain_of(&loops[job.level], itemsize)
    job.share = ceil_div(loops[job.level].size, tasks * grain) * grain
    run_tasks(copy_slice, job, ceil_div(loops[job.level].size, job.share), workers)


cdef inline int64_t grain_of(const Level* loop, int itemsize) noexcept nogil:
    """A loop that is dense on either side is cut at whole cache lines."""
    return 64 // itemsize if itemsize in (loop.stride[0], loop.stride[1]) else 1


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
        if job.operation.kernel == NULL and job.walk.depth > 1:
            copy_in_slices(&job, workers)
            return 0
        job.share = task_share(job.count, workers, kLineGrain)
        run_tasks(run_share, &job, 1 if workers == 1 else ceil_div(job.count, job.share), workers)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.loops.__sizeof__()
