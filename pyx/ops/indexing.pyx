"""Gathers and scatters through a table of offsets."""

from libc.stdint cimport int64_t

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.kernels cimport Elementwise, Loop
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Nest, order_by, pad_loops, read_nest, run_nest, volume


cdef enum:
    kElementsPerWorker = 1 << 15


cdef struct Job:
    Elementwise kernel
    const Nest* nest
    char** data
    int64_t tasks


cdef void run_slice(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Nest nest = job.nest[0]
    cdef Loop* loop = &nest.loops[max(nest.depth - 1, 0)]
    cdef int64_t first = loop.size * task // job.tasks
    loop.size = loop.size * (task + 1) // job.tasks - first
    run_nest(
        job.kernel, &nest,
        job.data[0] + first * loop.stride[0], job.data[1] + first * loop.stride[1], job.data[2] + first * loop.stride[2],
    )


cdef int read_loops(Nest* nest, out, values, offsets) except -1:
    cdef int64_t itemsize = out.dtype.itemsize
    strides = [tuple([stride * size for stride in each.strides]) for each, size in ((out, itemsize), (values, itemsize), (offsets, 8))]
    return read_nest(nest, 1, out.shape, strides[0], strides[1], strides[2])


cdef class GatherStep(Step):
    """`Backend.gather`."""

    cdef Elementwise kernel
    cdef Nest nest

    def __init__(self, out, source, offsets):
        self.kernel = copy_kernels(kernels_of(out.dtype)).gather
        read_loops(&self.nest, out, source, offsets)
        order_by(&self.nest, 0)
        pad_loops(&self.nest)

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef int workers = workers_for(volume(&self.nest), kElementsPerWorker)
        cdef Job job = Job(self.kernel, &self.nest, operands, min(workers, self.nest.loops[max(self.nest.depth - 1, 0)].size))
        run_tasks(run_slice, &job, job.tasks, workers)
        return 0


cdef class ScatterStep(Step):
    """`Backend.scatter`, with every chain in the target's dtype. One thread keeps the order."""

    cdef Elementwise kernel
    cdef Nest nest

    def __init__(self, target, values, offsets, bint add):
        self.kernel = copy_kernels(kernels_of(target.dtype)).scatter_add if add else copy_kernels(kernels_of(target.dtype)).scatter
        read_loops(&self.nest, target, values, offsets)
        pad_loops(&self.nest)

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = Job(self.kernel, &self.nest, operands, 1)
        run_tasks(run_slice, &job, 1, 1)
        return 0
