from libc.stdint cimport int64_t


cdef class Step:
    cdef readonly int64_t scratch_bytes
    cdef int run(self, char** operands, char* scratch) except -1 nogil
    cdef int run_on(self, addresses) except -1
