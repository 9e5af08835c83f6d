from libc.stdint cimport int64_t

from convdrop._native.openmp cimport Work

cdef bint can_borrow_pool(int threads, int64_t now) noexcept nogil
cdef void run_on_pool(int threads, Work work, void* argument) noexcept nogil
