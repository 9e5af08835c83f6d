# The primitives of threading: atomic words, a clock, sleep on a word, thread-local memory and fork handlers.

from libc.stdint cimport int64_t, uint32_t


cdef extern from *:
    """
    #include <stdint.h>
    #include <time.h>

    static inline uint32_t atomic_read(const uint32_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
    static inline void atomic_write(uint32_t* word, uint32_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
    static inline uint32_t atomic_swap(uint32_t* word, uint32_t value) { return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL); }
    static inline uint32_t atomic_sub(uint32_t* word, uint32_t value) { return __atomic_fetch_sub(word, value, __ATOMIC_ACQ_REL); }
    static inline bool atomic_replace(uint32_t* word, uint32_t expected, uint32_t value) {
        return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    }

    static inline int64_t nanoseconds() {
        timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    }

    static inline void cpu_relax() {
    #if defined(__x86_64__)
        __builtin_ia32_pause();
    #elif defined(__aarch64__)
        asm volatile("yield");
    #endif
    }

    template <class T> static inline T* thread_scratch() {
        alignas(64) static thread_local T scratch;
        T* address = &scratch;
        asm("" : "+r"(address));  // or the compiler looks the address up again at each use
        return address;
    }

    #ifdef __linux__
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static inline void sleep_on(uint32_t* word, uint32_t value, int seconds) {
        timespec timeout = {seconds, 0};
        syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, seconds ? &timeout : nullptr);
    }
    static inline void wake(uint32_t* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1); }
    #else
    static inline void sleep_on(uint32_t*, uint32_t, int) {
        timespec nap = {0, 1000000};
        nanosleep(&nap, nullptr);
    }
    static inline void wake(uint32_t*) {}
    #endif
    """
    uint32_t atomic_read(const uint32_t* word) nogil
    void atomic_write(uint32_t* word, uint32_t value) nogil
    # These two return what the word held before.
    uint32_t atomic_swap(uint32_t* word, uint32_t value) nogil
    uint32_t atomic_sub(uint32_t* word, uint32_t value) nogil
    bint atomic_replace(uint32_t* word, uint32_t expected, uint32_t value) nogil
    int64_t nanoseconds() nogil
    void cpu_relax() nogil
    # This thread's own T, for what is too large for a stack, which may be as small as 32 KB.
    T* thread_scratch[T]() nogil
    # Sleeps if the word holds the value, for at most `seconds` unless that is 0. It may return early.
    void sleep_on(uint32_t* word, uint32_t value, int seconds) nogil
    # Does not read the word, which may have been freed.
    void wake(uint32_t* word) nogil


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil, void (*child)() noexcept nogil)
