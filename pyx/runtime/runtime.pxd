from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.scheduler cimport Body, Task


cdef enum:
    kTasksPerWorker = 4  # so that the others can make up for one that is slow
    kLineGrain = 64  # elements that are whole cache lines at any itemsize


cdef const Kernels* kernels_for(int itemsize) noexcept nogil
cdef const Kernels* kernels_of(dtype) except NULL
cdef int workers_for(int64_t work, int64_t least_each) noexcept nogil
cdef void run_tasks(Task task, void* job, int64_t count, int workers) noexcept nogil
cdef void run_in_one_region(Body body, void* argument) noexcept nogil


cdef inline int64_t task_share(int64_t count, int workers, int64_t grain) noexcept nogil:
    """How many of `count` elements make a task: all of them for one worker, or else a multiple of `grain`."""
    return count if workers == 1 else ceil_div(count, kTasksPerWorker * workers * grain) * grain
