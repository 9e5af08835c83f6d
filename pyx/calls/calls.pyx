"""Finds and runs the cached Program of a native call. See convdrop/_program/calls.py.

A large kernel evicts the interpreter from the caches, and the checks of the next call then take as long as a small layer.
"""

from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t

from convdrop._native.cache cimport Key, add_value, add_word, find, finished_key, start_key
from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.primitive cimport active_trace
from convdrop._native.step cimport Step


cdef class CachedCall:
    """A program whose operands are the call's tensors and then one new allocation, and the layout of the result in that."""

    cdef Step program
    cdef int64_t size, offset
    cdef object shape, strides, dtype

    def __init__(self, Step program, int64_t size, int64_t offset, shape, strides, dtype):
        self.program, self.size, self.offset, self.shape, self.strides, self.dtype = program, size, offset, shape, strides, dtype


cdef class Caller:
    """Calls a function of tensors, or its program. `on_miss(key, function, arguments, options, tensors)` stands in for the first."""

    cdef object on_miss, grad_mode, backend, storage, array, tensor_of
    cdef type variable

    def __init__(self, on_miss, grad_mode, backend, storage, array, type variable):
        self.on_miss, self.grad_mode, self.backend = on_miss, grad_mode, backend
        self.storage, self.array, self.variable, self.tensor_of = storage, array, variable, variable._of

    cdef bint add_argument(self, Key* key, object value, list tensors, list addresses) except -1:
        if not PyObject_TypeCheck(value, <PyTypeObject*>self.variable):
            return add_value(key, value)
        if value._requires_grad and self.grad_mode.recording:
            return False
        array = value._array
        storage = array.storage
        tensors.append(value)
        addresses.append(array.address)
        # Tensors have only a few dtypes, which are never freed.
        return (
            storage.backend is self.backend and add_word(key, <int64_t><PyObject*>array.dtype + (storage.exposed is True))
            and add_value(key, array.shape) and add_value(key, array.strides)
        )

    def __call__(self, function, tuple arguments, dict options):
        cdef Key words
        cdef list tensors = [], addresses = []
        cdef bint is_keyed = active_trace() is None
        start_key(&words)
        for value in arguments:
            is_keyed = is_keyed and self.add_argument(&words, value, tensors, addresses)
        for name, value in options.items():
            is_keyed = is_keyed and add_word(&words, 0) and add_value(&words, name)
            is_keyed = is_keyed and self.add_argument(&words, value, tensors, addresses)
        if not is_keyed:
            return function(*arguments, **options)
        cdef tuple key = finished_key(&words, function)
        found = find(key)
        if type(found) is not CachedCall:
            return self.on_miss(key, function, arguments, options, tensors)
        cdef CachedCall call = <CachedCall>found
        cdef Buffer memory = allocate(call.size)
        addresses.append(<size_t>memory.data)
        call.program.run_on(addresses)
        owner = self.storage(self.backend, memory, True, False)
        return self.tensor_of(self.array(owner, <size_t>memory.data + call.offset, call.shape, call.strides, call.dtype))
