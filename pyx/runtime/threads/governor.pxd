cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Governor:
    cdef int limit
    cdef int64_t debt, delay, fell_at, rises_at

    cpdef void reset(self) noexcept nogil
    cpdef int allowed(self, int threads, int64_t now) noexcept nogil
    cpdef void record(self, int threads, int64_t tasks, int64_t working, int64_t waiting, int64_t now) noexcept nogil
