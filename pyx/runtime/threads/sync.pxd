# The primitives of threading: atomic words, a pause, and thread-local memory.

from libc.stdint cimport int64_t, uint32_t


cdef extern from *:
    """
    #include <stdint.h>

    static inline uint32_t atomic_read(const uint32_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
    static inline void atomic_write(uint32_t* word, uint32_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
    static inline uint32_t atomic_swap(uint32_t* word, uint32_t value) { return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL); }
    static inline uint32_t atomic_sub(uint32_t* word, uint32_t value) { return __atomic_fetch_sub(word, value, __ATOMIC_ACQ_REL); }
    static inline bool atomic_replace(uint32_t* word, uint32_t expected, uint32_t value) {
        return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    }
    static inline int64_t take_next(int64_t* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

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
    """
    uint32_t atomic_read(const uint32_t* word) nogil
    void atomic_write(uint32_t* word, uint32_t value) nogil
    # These two return what the word held before.
    uint32_t atomic_swap(uint32_t* word, uint32_t value) nogil
    uint32_t atomic_sub(uint32_t* word, uint32_t value) nogil
    bint atomic_replace(uint32_t* word, uint32_t expected, uint32_t value) nogil
    # Gives each caller another number. It orders no other memory.
    int64_t take_next(int64_t* counter) nogil
    void cpu_relax() nogil
    # This thread's own T, for what is too large for a stack, which may be as small as 32 KB.
    T* thread_scratch[T]() nogil
