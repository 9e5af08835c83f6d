"""Copies, conversions and the operators of include/elementwise.h, on any strides."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Elementwise, Kernels, Loop, kOperatorCount, kOperatorNames
from convdrop._native.runtime cimport kernels_for, run_tasks, workers_for
from convdrop._native.strided cimport Nest, copy_nest, order_by, pad_loops, read_nest, run_nest, volume


cdef struct Job:
    const Kernels* kernels
    Elementwise kernel
    Nest nest
    int split  # the loop that the tasks share out
    int64_t tasks
    char* out
    const char* a
    const char* b


cdef dict OPERATORS = {kOperatorNames[index].decode(): index for index in range(kOperatorCount)}


cdef void run_slice(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Nest nest = job.nest
    cdef Loop* loop = &nest.loops[job.split]
    cdef int64_t first = loop.size * task // job.tasks
    cdef char* out = job.out + first * loop.stride[0]
    cdef const char* a = job.a + first * loop.stride[1]
    loop.size = loop.size * (task + 1) // job.tasks - first
    if job.kernel == job.kernels.copy:
        copy_nest(job.kernels, &nest, out, a, False)
    else:
        run_nest(job.kernel, &nest, out, a, job.b + first * loop.stride[2])


def apply(
    str name, int itemsize, tuple shape,
    size_t out, tuple out_strides, size_t a, tuple a_strides, size_t b, tuple b_strides,
):
    """out = name(a, b), where name may also be "copy" or "convert". A unary operator is given its operand twice."""
    cdef Job job
    cdef int level, workers
    cdef bint converting = name == "convert"
    job.kernels = kernels_for(itemsize)
    job.out, job.a, job.b = <char*>out, <const char*>a, <const char*>b
    read_nest(&job.nest, 1 if converting else itemsize, shape, out_strides, a_strides, b_strides)
    if converting:
        job.kernel = job.kernels.convert
        for level in range(job.nest.depth):
            job.nest.loops[level].stride[0] *= itemsize
            job.nest.loops[level].stride[1] *= 4 if itemsize == 8 else 8
            job.nest.loops[level].stride[2] = job.nest.loops[level].stride[1]
    elif name == "copy":
        job.kernel = job.kernels.copy
    else:
        job.kernel = job.kernels.operators[<int>OPERATORS[name]]
    with nogil:
        order_by(&job.nest, 0)
        pad_loops(&job.nest)
        workers = workers_for(volume(&job.nest), 1 << 15)
        job.split = 0
        for level in range(1, job.nest.depth):
            if job.nest.loops[level].size >= min(4 * workers, job.nest.loops[job.split].size):
                job.split = level
        job.tasks = 1 if workers == 1 else min(4 * workers, job.nest.loops[job.split].size)
        if volume(&job.nest):
            run_tasks(run_slice, &job, job.tasks, workers)
