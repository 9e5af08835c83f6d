from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels
from convdrop._native.scheduler cimport Body, Task

cdef const Kernels* kernels_for(int itemsize) noexcept nogil
cdef const Kernels* kernels_of(dtype) except NULL
cdef int workers_for(int64_t work, int64_t least_each) noexcept nogil
cdef void run_tasks(Task task, void* job, int64_t count, int workers) noexcept nogil
cdef void run_in_one_region(Body body, void* argument) noexcept nogil
