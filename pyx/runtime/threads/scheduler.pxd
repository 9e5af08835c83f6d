from libc.stdint cimport int64_t

ctypedef void (*Task)(void* job, int64_t task, int worker) noexcept nogil
ctypedef void (*Body)(void* argument) noexcept nogil

cdef enum:
    kMaxThreads = 1024

cdef void schedule(Task task, void* job, int64_t count, int workers, int threads) noexcept nogil
cdef void schedule_together(Body body, void* argument, int threads) noexcept nogil
cdef void restart() noexcept nogil
