from libc.stdint cimport int64_t


cdef class Buffer:
    cdef char* data
    cdef int64_t capacity
    cdef object __weakref__

cdef Buffer allocate(int64_t size)


cdef inline int64_t whole_lines(int64_t size) noexcept nogil:
    return (size + 63) // 64 * 64
