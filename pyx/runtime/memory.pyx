"""Aligned host memory. A bounded pool keeps freed pages, since fresh ones cost as much as a kernel.

Idle ranges are split and joined, so a network's small late layers reuse the pages of its large early ones.
The GIL guards the pool.
"""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memmove
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stdlib cimport posix_memalign
from posix.unistd cimport _SC_PAGESIZE, sysconf


cdef extern from *:
    """
    #include <sys/mman.h>
    static void prefer_huge_pages(void* data, size_t size) {
    #ifdef MADV_HUGEPAGE
        madvise(data, size, MADV_HUGEPAGE);
    #endif
    }
    // AddressSanitizer only guards what malloc hands out.
    #ifdef __SANITIZE_ADDRESS__
    static const int64_t kSmallestPooled = INT64_MAX;
    #else
    static const int64_t kSmallestPooled = 32 << 10;
    #endif
    """
    void prefer_huge_pages(void* data, size_t size)
    const int64_t kSmallestPooled


cdef enum:
    kPoolRanges = 256
    kPoolBytes = 256 << 20
    kHugePage = 2 << 20


cdef struct PageRange:
    char* data
    int64_t capacity


cdef PageRange pool[kPoolRanges]  # oldest first; no two touch
cdef int pool_count = 0
cdef int64_t pool_bytes = 0
cdef int64_t page = sysconf(_SC_PAGESIZE)


cdef PageRange take(int index) noexcept:
    global pool_count, pool_bytes
    cdef PageRange block = pool[index]
    pool_count -= 1
    pool_bytes -= block.capacity
    memmove(&pool[index], &pool[index + 1], (pool_count - index) * sizeof(PageRange))
    return block


cdef void unmap(PageRange block) noexcept:
    if block.capacity:
        munmap(block.data, block.capacity)


cdef void keep(PageRange block) noexcept:
    global pool_count, pool_bytes
    cdef int index
    if block.capacity > kPoolBytes:
        unmap(block)
        return
    while pool_count == kPoolRanges or pool_bytes + block.capacity > kPoolBytes:
        unmap(take(0))
    for index in range(pool_count - 1, -1, -1):
        if pool[index].data + pool[index].capacity == block.data or block.data + block.capacity == pool[index].data:
            block.data = min(block.data, pool[index].data)
            block.capacity += take(index).capacity
    pool[pool_count] = block
    pool_count += 1
    pool_bytes += block.capacity


cdef void unmap_pool() noexcept:
    while pool_count:
        unmap(take(0))


cdef char* map_pages(int64_t size) noexcept:
    cdef int64_t slack = kHugePage if size >= kHugePage else 0
    cdef char* data = <char*>mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        return NULL
    if not slack:
        return data
    cdef int64_t lead = -<size_t>data % kHugePage
    unmap(PageRange(data, lead))
    unmap(PageRange(data + lead + size, slack - lead))
    prefer_huge_pages(data + lead, size)
    return data + lead


cdef PageRange obtain(int64_t size) noexcept:
    """Its data is null if there is no memory."""
    cdef int index, best = -1
    cdef void* data = NULL
    cdef PageRange block
    if size < kSmallestPooled:
        return PageRange(NULL, 0) if posix_memalign(&data, 64, max(size, 1)) else PageRange(<char*>data, size)
    size += -<size_t>size % page
    for index in range(pool_count):
        # Of equal ranges, the newest is the likeliest to be in the cache.
        if size <= pool[index].capacity and (best < 0 or pool[index].capacity <= pool[best].capacity):
            best = index
    if best >= 0:
        block = take(best)
        if block.capacity > size:
            keep(PageRange(block.data + size, block.capacity - size))
        return PageRange(block.data, size)
    block = PageRange(map_pages(size), size)
    if block.data == NULL:
        unmap_pool()
        block.data = map_pages(size)
    return block


cdef class Buffer:
    """Uninitialised bytes, aligned to a cache line."""

    def __dealloc__(self):
        if self.capacity < kSmallestPooled:
            free(self.data)
        else:
            keep(PageRange(self.data, self.capacity))

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.capacity, False, flags)

    @property
    def address(self):
        return <size_t>self.data


cdef Buffer allocate(int64_t size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef PageRange block = obtain(size)
    if block.data == NULL:
        raise MemoryError(f"cannot allocate {size:,} bytes on the CPU. Use a smaller batch or image.")
    buffer.data, buffer.capacity = block.data, block.capacity
    return buffer


def empty(int64_t size):
    return allocate(size)


def empty_pool():
    unmap_pool()


def address_of(array):
    """The address of the first element of any strided buffer."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address
