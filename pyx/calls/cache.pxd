from libc.stdint cimport int64_t


cdef enum:
    kKeyWords = 160


cdef struct Key:
    int length
    int64_t words[kKeyWords]


cdef inline bint add_word(Key* key, int64_t word) noexcept:
    if key.length == kKeyWords:
        return False
    key.words[key.length] = word
    key.length += 1
    return True


cdef void start_key(Key* key) noexcept
cdef bint add_value(Key* key, object value) except -1
cdef tuple finished_key(const Key* key, object subject)
cpdef object find(tuple key)
