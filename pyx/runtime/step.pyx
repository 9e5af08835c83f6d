"""A primitive that has been prepared for given layouts, and can then run on any memory that has them."""

from convdrop._native.memory cimport Buffer, allocate, whole_lines


cdef enum:
    kMostOnStack = 16


cdef class Step:
    """A subclass works everything out in `__init__`, from shapes, strides and numbers alone, and sets `scratch_bytes`.

    It never changes after that, so many threads may run it at once. `run` gets the address of each operand among the
    primitive's arguments, in their order, and scratch that is aligned to a cache line. It allocates nothing.
    """

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef int run_on(self, addresses) except -1:
        """With scratch from the pool."""
        cdef Py_ssize_t index, count = len(addresses)
        cdef int64_t table_bytes = whole_lines(count * sizeof(char*))
        cdef Buffer memory
        cdef char* on_stack[kMostOnStack]
        cdef char** operands = on_stack
        # An aligned allocation would be a tenth of a small call.
        if self.scratch_bytes or count > kMostOnStack:
            memory = allocate(table_bytes + self.scratch_bytes)
            operands = <char**>memory.data
        for index in range(count):
            operands[index] = <char*><size_t>addresses[index]
        with nogil:
            self.run(operands, <char*>operands + table_bytes)
        return 0

    def __call__(self, *addresses):
        self.run_on(addresses)


cdef class PythonStep(Step):
    """Takes the GIL, and calls `function` with the addresses of `count` operands."""

    cdef object function
    cdef int count

    def __init__(self, function, int count):
        self.function, self.count = function, count

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef int index
        with gil:
            addresses = []
            for index in range(self.count):
                addresses.append(<size_t>operands[index])
            self.function(*addresses)
        return 0
