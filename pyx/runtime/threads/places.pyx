"""The CPUs to work on, as the system and OpenMP's environment variables have them."""

from libc.stdlib cimport free, malloc

from convdrop._native.openmp cimport (
    binds_to_first_place, omp_get_max_threads, omp_get_num_places, omp_get_place_num_procs, omp_get_place_proc_ids,
    omp_get_thread_limit,
)
from convdrop._native.system cimport usable_cores


def system_cores():
    """How many cores macOS or Windows gives this process. 0 on other systems."""
    return max(0, usable_cores())


def bound_cpus():
    """The CPUs that OpenMP binds a team to. Empty if it binds no threads."""
    cdef int place, count
    cdef int* ids
    cpus = set()
    for place in range(min(1, omp_get_num_places()) if binds_to_first_place() else omp_get_num_places()):
        count = omp_get_place_num_procs(place)
        ids = <int*>malloc(max(1, count) * sizeof(int))
        if ids == NULL:
            raise MemoryError()
        try:
            omp_get_place_proc_ids(place, ids)
            cpus.update([ids[index] for index in range(count)])
        finally:
            free(ids)
    return cpus


def thread_limit():
    return omp_get_thread_limit()


def default_team_size():
    """This thread's, which `torch.set_num_threads` sets."""
    return omp_get_max_threads()
