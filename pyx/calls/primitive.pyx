"""The way in which the CPU's primitives are called, and the trace that may be watching them."""

from threading import local

from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.step cimport Step

cdef object this_thread = local()
cdef int traces = 0  # on all threads


cpdef object active_trace():
    """This thread's, or None."""
    return getattr(this_thread, "trace", None) if traces else None


cdef class Tracing:
    """A `with` block in which this thread's primitives and allocations are shown to `trace`, or with None to nothing."""

    cdef object trace, outer

    def __init__(self, trace):
        self.trace = trace

    def __enter__(self):
        global traces
        self.outer = active_trace()
        this_thread.trace = self.trace
        traces += 1

    def __exit__(self, *exception):
        global traces
        this_thread.trace, self.outer = self.outer, None
        traces -= 1


def allocate_in_sight(size):
    """`Backend.allocate`."""
    cdef Buffer memory = allocate(size)
    trace = active_trace()
    if trace is not None:
        trace.allocated(memory, <size_t>memory.data, size)
    return memory


cdef int add_addresses(values, list addresses) except -1:
    for value in values:
        if type(value) is tuple or type(value) is list:
            add_addresses(value, addresses)
        elif not (value is None or type(value) is int or type(value) is float or type(value) is str):
            address = getattr(value, "address", None)
            if address is not None:
                addresses.append(address)
    return 0


cdef class Primitive:
    """A method of the backend. `prepare` takes its arguments and gives a step, or None to decline. A call runs that step.

    Operands are the arguments that have an address, at any depth in plain tuples and lists. From the same arguments,
    `writes` picks those that are written, and `updates` those that are read too. By default, the first is written.
    A `random` one gives other values on each call.
    """

    cdef readonly object name, prepare, writes, updates
    cdef readonly bint random

    def __init__(self, str name, prepare, *, writes=None, updates=None, bint random=False):
        self.name, self.prepare, self.writes, self.updates, self.random = name, prepare, writes, updates, random

    def __call__(self, *arguments):
        cdef Step step = self.prepare(*arguments)
        cdef list addresses = []
        if step is None:
            return False
        trace = active_trace()
        if trace is not None:
            trace.record(self, arguments)
        add_addresses(arguments, addresses)
        if trace is None:
            step.run_on(addresses)
        else:
            with Tracing(None):
                step.run_on(addresses)
        return True

    @classmethod
    def __class_getitem__(cls, parameters):
        return cls

    def __repr__(self):
        return f"<primitive {self.name}>"
