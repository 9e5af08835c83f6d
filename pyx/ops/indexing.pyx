"""Gathers and scatters through a table of offsets."""

from libc.stdint cimport int64_t

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.kernels cimport Elementwise, Loop
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.strided cimport Nest, order_by, pad_loops, read_nest, run_nest, volume


cdef struct Job:
    Elementwise kernel
    Nest nest  # over the result, the values and the offsets
    char* data[3]
    int64_t tasks


cdef void run_slice(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Nest nest = job.nest
    cdef Loop* loop = &nest.loops[max(nest.depth - 1, 0)]
    cdef int64_t first = loop.size * task // job.tasks
    loop.size = loop.size * (task + 1) // job.tasks - first
    run_nest(
        job.kernel, &nest,
        job.data[0] + first * loop.stride[0], job.data[1] + first * loop.stride[1], job.data[2] + first * loop.stride[2],
    )


cdef int read_job(Job* job, out, values, offsets) except -1:
    cdef int64_t itemsize = out.dtype.itemsize
    strides = [tuple([stride * size for stride in each.strides]) for each, size in ((out, itemsize), (values, itemsize), (offsets, 8))]
    read_nest(&job.nest, 1, out.shape, strides[0], strides[1], strides[2])
    job.data[0], job.data[1], job.data[2] = <char*><size_t>out.address, <char*><size_t>values.address, <char*><size_t>offsets.address
    return 0


def gather(out, source, offsets):
    """`Backend.gather`."""
    cdef Job job
    job.kernel = copy_kernels(kernels_of(out.dtype)).gather
    read_job(&job, out, source, offsets)
    order_by(&job.nest, 0)
    pad_loops(&job.nest)
    cdef int workers = workers_for(volume(&job.nest), 1 << 15)
    job.tasks = min(workers, job.nest.loops[max(job.nest.depth - 1, 0)].size)
    with nogil:
        run_tasks(run_slice, &job, job.tasks, workers)


def scatter(target, values, offsets, bint add):
    """`Backend.scatter`. One thread keeps the order."""
    cdef Job job
    job.kernel = copy_kernels(kernels_of(target.dtype)).scatter_add if add else copy_kernels(kernels_of(target.dtype)).scatter
    read_job(&job, target, values, offsets)
    pad_loops(&job.nest)
    job.tasks = 1
    with nogil:
        run_tasks(run_slice, &job, 1, 1)
