"""Aligned host memory. A bounded pool keeps freed blocks, since fresh pages cost as much as a kernel.

The GIL guards the pool.
"""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memmove
from posix.stdlib cimport posix_memalign


cdef extern from *:
    """
    #include <sys/mman.h>
    static void prefer_huge_pages(void* data, size_t size) {
    #ifdef MADV_HUGEPAGE
        madvise(data, size, MADV_HUGEPAGE);
    #endif
    }
    """
    void prefer_huge_pages(void* data, size_t size)


cdef enum:
    kPoolBlocks = 64
    kPoolBytes = 256 << 20
    kSmallestPooled = 16 << 10
    kHugePage = 2 << 20


cdef struct Block:
    char* data
    int64_t capacity


cdef Block pool[kPoolBlocks]  # oldest first
cdef int pool_count = 0
cdef int64_t pool_bytes = 0


cdef Block take(int index) noexcept:
    global pool_count, pool_bytes
    cdef Block block = pool[index]
    pool_count -= 1
    pool_bytes -= block.capacity
    memmove(&pool[index], &pool[index + 1], (pool_count - index) * sizeof(Block))
    return block


cdef void give_back(Block block) noexcept:
    global pool_count, pool_bytes
    if not kSmallestPooled <= block.capacity <= kPoolBytes:
        free(block.data)
        return
    while pool_count == kPoolBlocks or pool_bytes + block.capacity > kPoolBytes:
        free(take(0).data)
    pool[pool_count] = block
    pool_count += 1
    pool_bytes += block.capacity


cdef Block obtain(int64_t size) noexcept:
    cdef int index
    cdef void* data = NULL
    cdef bint huge = size >= kHugePage
    if size >= kSmallestPooled:
        # The newest block is the likeliest to be in the cache.
        for index in range(pool_count - 1, -1, -1):
            if 0 <= pool[index].capacity - size <= size // 4:
                return take(index)
    while posix_memalign(&data, kHugePage if huge else 64, max(size, 1)):
        if not pool_count:
            return Block(NULL, 0)
        free(take(0).data)
    if huge:
        prefer_huge_pages(data, size)
    return Block(<char*>data, size)


cdef class Buffer:
    """Uninitialised bytes, aligned to a cache line."""

    def __dealloc__(self):
        give_back(Block(self.data, self.capacity))

    @property
    def address(self):
        return <size_t>self.data


cdef Buffer allocate(int64_t size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef Block block = obtain(size)
    if block.data == NULL:
        raise MemoryError(f"cannot allocate {size:,} bytes on the CPU. Use a smaller batch or image.")
    buffer.data, buffer.capacity = block.data, block.capacity
    return buffer


def empty(int64_t size):
    return allocate(size)


def address_of(array):
    """The address of the first element of any strided buffer."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address
