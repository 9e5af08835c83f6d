# Every call into OpenMP. A build without it starts its team's threads itself.

ctypedef void (*Work)(void* argument, int thread) noexcept nogil


cdef extern from *:
    """
    #ifdef _OPENMP
    #include <omp.h>
    static const bool kHasOpenMp = true;
    static inline void run_parallel(int threads, void (*work)(void*, int), void* argument) {
    #pragma omp parallel num_threads(threads)
        work(argument, omp_get_thread_num());
    }
    // OpenMP 5.1 renames the enumerator from `master` to `primary`.
    static inline bool binds_to_first_place() { return omp_get_proc_bind() == 2; }
    #else
    #include <limits.h>
    static const bool kHasOpenMp = false;
    static inline void run_parallel(int, void (*work)(void*, int), void* argument) { work(argument, 0); }
    static inline bool binds_to_first_place() { return false; }
    static inline int omp_get_max_threads() { return 1; }
    static inline int omp_get_thread_limit() { return INT_MAX; }
    static inline int omp_get_dynamic() { return 0; }
    static inline void omp_set_dynamic(int) {}
    static inline int omp_get_num_places() { return 0; }
    static inline int omp_get_place_num_procs(int) { return 0; }
    static inline void omp_get_place_proc_ids(int, int*) {}
    #endif
    """
    const bint kHasOpenMp
    void run_parallel(int threads, Work work, void* argument) nogil
    bint binds_to_first_place() nogil
    int omp_get_max_threads() nogil
    int omp_get_thread_limit() nogil
    int omp_get_dynamic() nogil
    void omp_set_dynamic(int dynamic) nogil
    int omp_get_num_places() nogil
    int omp_get_place_num_procs(int place) nogil
    void omp_get_place_proc_ids(int place, int* cpus) nogil
