"""Borrows the calling thread's OpenMP pool from PyTorch.

PyTorch's workers spin for milliseconds after each of its operations. A second team would have to fight them for the cores.
"""

from libc.stdint cimport int64_t

from convdrop._native.openmp cimport Work, omp_get_dynamic, omp_get_max_threads, run_parallel
from convdrop._native.system cimport at_fork


cdef extern from *:
    """
    static thread_local bool borrowed_here = false;

    // Null unless PyTorch is loaded, in a build that could share its OpenMP.
    #if defined(_OPENMP) && defined(__linux__)
    #include <dlfcn.h>
    static void* torch_symbol(const char* name) {
        void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
        void* symbol = torch ? dlsym(torch, name) : nullptr;
        if (torch) dlclose(torch);
        dlerror();
        return symbol;
    }
    #else
    static void* torch_symbol(const char*) { return nullptr; }
    #endif
    """
    bint borrowed_here
    void* torch_symbol(const char* name) nogil


cdef enum:
    kLookInterval = 100_000_000  # nanoseconds between two looks for PyTorch, which may be imported at any time
    kPauseSoft = 1  # omp_pause_soft


ctypedef int (*PauseResources)(int kind) noexcept nogil

cdef bint is_safe = False, is_shared = False
cdef int64_t next_look = 0
cdef PauseResources pause_resources = NULL


def allow_borrowing():
    """Only for a process that is no fork of another: libgomp waits for ever on a pool whose threads stayed in the parent."""
    global is_safe
    is_safe = True


cdef void before_fork() noexcept nogil:
    """Ends the pool's threads, which PyTorch would otherwise wait for in the child. The parent's next region starts new ones."""
    global borrowed_here
    if borrowed_here and pause_resources != NULL:
        pause_resources(kPauseSoft)
    borrowed_here = False


cdef void after_fork_in_child() noexcept nogil:
    global is_safe
    is_safe = False


at_fork(before_fork, after_fork_in_child)


cdef void look_for_torch() noexcept nogil:
    global is_shared, pause_resources
    # Either library may have come with an OpenMP of its own.
    is_shared = torch_symbol("omp_get_max_threads") == <void*>omp_get_max_threads
    if is_shared:
        pause_resources = <PauseResources>torch_symbol("omp_pause_resource_all")


cdef bint can_borrow_pool(int threads, int64_t now) noexcept nogil:
    """Only at PyTorch's own team size: libgomp ends the threads that a smaller team leaves out, and a larger starts them anew."""
    global next_look
    if is_safe and not is_shared and now >= next_look:
        look_for_torch()
        next_look = now + kLookInterval
    return is_safe and is_shared and threads == omp_get_max_threads() and not omp_get_dynamic()


cdef void run_on_pool(int threads, Work work, void* argument) noexcept nogil:
    global borrowed_here
    borrowed_here = True
    run_parallel(threads, work, argument)
