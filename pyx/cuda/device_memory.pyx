"""Each thread's CUDA stream, and the quick half of the pool in convdrop/_backend/cuda/memory.py.

A block goes back to the stream that it was taken on, so it can be handed out again while its kernels are still queued.
"""

cimport cython

from threading import local

from convdrop._native.primitive cimport active_trace

cdef object this_thread = local()
cdef int scopes = 0  # the open OnStream blocks of all threads: with none, `this_thread` need not be read


cdef class OnStream:
    """A `with` block in which this thread's work on the device of `pool` goes to `stream`."""

    cdef object choice, outer

    def __init__(self, StreamPool pool, size_t stream):
        self.choice = pool, stream

    def __enter__(self):
        global scopes
        self.outer = getattr(this_thread, "choice", None)
        this_thread.choice = self.choice
        scopes += 1

    def __exit__(self, *exception):
        global scopes
        this_thread.choice, self.outer = self.outer, None
        scopes -= 1


@cython.no_gc_clear
cdef class Allocation:
    """A block of device memory. With the pool on, handing it back runs no Python, where a `__del__` would swallow Ctrl-C."""

    def __dealloc__(self):
        if self.release is not None:
            self.release(self.address)


cpdef object size_class(size):
    """Rounds up by at most an eighth, so that sizes that vary a little share blocks."""
    cdef unsigned long long wanted = size, unit = 512
    while unit << 4 <= wanted:
        unit <<= 1
    return (wanted + unit - 1) // unit * unit


cdef class StreamPool:
    """A subclass has `_new_block(size)` and `_free_at_once(address)`. `idle` holds addresses, by stream and size."""

    def __init__(self, bint enabled):
        self.idle, self.enabled = {}, enabled

    cpdef size_t stream(self) except? 0:
        """This thread's. 0 is the legacy default stream."""
        choice = getattr(this_thread, "choice", None) if scopes else None
        return choice[1] if choice is not None and choice[0] is self else 0

    cdef Allocation take(self, size, size_t stream):
        cdef Allocation allocation = Allocation.__new__(Allocation)
        cdef list addresses
        if not size:
            allocation.address = 0
        elif self.enabled:
            size = size_class(size)
            addresses = self.idle.setdefault((stream, size), [])
            allocation.address = addresses.pop() if addresses else self._new_block(size)
            allocation.release = (<object>addresses).append
        else:
            allocation.address = self._new_block(size)
            allocation.release = self._free_at_once
        return allocation

    def allocate(self, size):
        cdef Allocation allocation = self.take(size, self.stream())
        trace = active_trace()
        if trace is not None:
            trace.allocated(allocation, allocation.address, size)
        return allocation
