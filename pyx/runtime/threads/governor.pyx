"""Chooses fewer threads while they are being descheduled, and tries more again later. Times are in nanoseconds."""

cimport cython
from libc.stdint cimport int64_t


cdef enum:
    kWakeUp = 100_000  # a wait that a sleeping thread explains
    kMostDebt = 8_000_000  # a few of the scheduler's time slices
    kShortestDelay = 100_000_000
    kLongestDelay = 1_000_000_000


cdef inline int fewer(int threads) noexcept nogil:
    return max(1, threads * 3 // 4)


@cython.final
cdef class Governor:
    """Keeps a debt: the time lost to stalled workers, less the time that the next smaller team would have lost by its size."""

    cpdef void reset(self) noexcept nogil:
        self.limit = self.debt = self.delay = 0

    cpdef int allowed(self, int threads, int64_t now) noexcept nogil:
        """How many of `threads` the next loop may use."""
        if self.limit and now >= self.rises_at:
            self.limit = 2 * self.limit if 2 * self.limit < threads else 0
            self.rises_at = now + kShortestDelay
        return min(threads, self.limit) if self.limit else threads

    cpdef void record(self, int threads, int64_t tasks, int64_t working, int64_t waiting, int64_t now) noexcept nogil:
        """Takes note of a loop that was allowed `threads`. Its caller did `tasks` while `working`, and was otherwise `waiting`."""
        # A worker that is running finishes its last task in about the time that the caller took for one.
        cdef int64_t stall = max(0, waiting - 2 * working // max(1, tasks) - kWakeUp)
        cdef int64_t saved = working * (threads - fewer(threads)) // fewer(threads)
        # One stall proves nothing, however long: the whole process may have been stopped.
        self.debt = max(0, self.debt + min(stall - saved, kMostDebt // 2))
        if self.debt <= kMostDebt:
            return
        # A trial of more threads costs a few time slices, so trials that fail come ever more rarely.
        cdef bint again = self.delay and now - self.fell_at < self.delay + kLongestDelay
        self.delay = min(2 * self.delay, kLongestDelay) if again else kShortestDelay
        self.limit, self.debt = fewer(threads), kMostDebt // 2
        self.fell_at, self.rises_at = now, now + self.delay
