# Every call into the operating system. This folder has a header for each.

from libc.stdint cimport int64_t, uint32_t


cdef extern from "system/system.h" nogil:
    ctypedef struct Thread:
        pass

    # False if the system refuses. A thread that has started must be joined or detached.
    bint start_thread(Thread* thread, void* (*run)(void*) noexcept nogil, void* argument)
    void join_thread(Thread thread)
    void detach_thread(Thread thread)
    void yield_core()
    # In bytes. For a thread other than the main one.
    size_t stack_size()
    # Either may be null.
    void at_fork(void (*before)() noexcept nogil, void (*in_child)() noexcept nogil)

    int64_t nanoseconds()
    # Sleeps if the word holds the value, for at most `seconds` unless that is 0. It may return early.
    void sleep_on(uint32_t* word, uint32_t value, int seconds)
    # Wakes a sleeper of the same module. Does not read the word, which may have been freed.
    void wake(uint32_t* word)

    int64_t page_bytes()
    # Null if there is no memory.
    char* map_pages(size_t size)
    # Takes any whole pages: a part of a mapping, or several that touch.
    void unmap_pages(char* data, size_t size)
    # Lets the system take the pages' memory. They can be written again, and hold anything until then.
    void discard_pages(char* data, size_t size)
    # In bytes. 0 if the system has none to give.
    const int64_t kHugePage
    void prefer_huge_pages(char* data, size_t size)
    # Aligned to a cache line. Null if there is no memory.
    char* allocate_lines(size_t size)
    void free_lines(char* data)
    # Gives malloc's free pages back to the system, where malloc would keep them.
    void trim_heap()

    # These two are at most 0 if the system does not say. The cache is one core's share.
    int usable_cores()
    int64_t l2_cache_bytes()
