from convdrop._native.openmp cimport Work

cdef bint try_lock() noexcept nogil
cdef void unlock() noexcept nogil
cdef void keep_team(int size) noexcept nogil
cdef void run_on_team(int workers, Work work, void* argument) noexcept nogil
cdef void with_guests(int threads, Work body, void* argument) noexcept nogil
cdef void run_on_pool_or_guests(int threads, int workers, Work work, void* argument) noexcept nogil
