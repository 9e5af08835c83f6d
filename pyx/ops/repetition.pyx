"""Tells, in one pass, whether a scatter can have a long chain."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.strided cimport Cursor, Nest, advance, order_by, pad_loops, read_nest


cdef enum:
    kBucketBits = 12


def most_repeats(offsets):
    """At least how often the commonest of the int64 `offsets` occurs. Equal ones share a bucket, and so may others."""
    cdef Nest nest
    cdef Cursor cursor
    cdef Buffer buckets = allocate(sizeof(int64_t) << kBucketBits)
    cdef int64_t* counts = <int64_t*>buckets.data
    cdef const char* first = <const char*><size_t>offsets.address
    cdef uint64_t offset
    cdef int64_t index, most = 0
    read_nest(&nest, 8, offsets.shape, offsets.strides, offsets.strides, offsets.strides)
    order_by(&nest, 0)
    pad_loops(&nest)
    cdef int64_t size = nest.loops[0].size, stride = nest.loops[0].stride[0]
    with nogil:
        memset(&cursor, 0, sizeof(cursor))
        memset(counts, 0, sizeof(int64_t) << kBucketBits)
        while True:
            for index in range(size):
                memcpy(&offset, first + cursor.offset[0] + index * stride, sizeof(offset))
                # Fibonacci hashing spreads the multiples of any stride.
                counts[offset * 0x9E3779B97F4A7C15ULL >> (64 - kBucketBits)] += 1
            if not advance(&nest, 1, &cursor):
                break
        for index in range(1 << kBucketBits):
            most = max(most, counts[index])
    return most
