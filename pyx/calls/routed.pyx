"""Finds and runs the Programs of PyTorch's calls. See convdrop/torch/_routing/known.py.

It reads tensors through their Python attributes alone, so it is not compiled against PyTorch.
"""

from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t

from convdrop._native.cache cimport Key, add_value, add_word, find, finished_key, start_key
from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.primitive cimport active_trace
from convdrop._native.step cimport Step

from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType

cdef frozenset COMPILED = frozenset([BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType])


cdef class RoutedProgram:
    """A program whose operands are a call's tensors, and then new ones.

    Each of `allocations` is a function that makes one for a result that waits for a backward pass, another for a
    result that does not, and their arguments. `places` finds each result among the operands, or is None.
    `extents` has each given tensor's bytes, from its first element. `note_writes` takes those at `written`.
    """

    cdef Step program
    cdef list allocations, places, written, extents
    cdef object note_writes

    def __init__(self, Step program, list allocations, list places, list written, list extents, note_writes):
        self.program, self.allocations, self.places = program, allocations, places
        self.written, self.extents, self.note_writes = written, extents, note_writes

    cdef bint overwrites_an_operand(self, list addresses) except -1:
        cdef Py_ssize_t at, other, count = len(addresses)
        if not self.written or count == 1:
            return False
        cdef Buffer memory = allocate(2 * count * sizeof(int64_t))
        cdef int64_t* low = <int64_t*>memory.data
        cdef int64_t* high = low + count
        for at in range(count):
            low[at], high[at] = self.extents[at]
            low[at] += <size_t>addresses[at]
            high[at] += <size_t>addresses[at]
        for at in self.written:
            for other in range(count):
                if other != at and low[at] < high[other] and low[other] < high[at]:
                    return True
        return False

    cpdef list run(self, list tensors, bint lasting, Step instead=None):
        """The results, or None if nothing was done. `instead` is another program for the same operands."""
        cdef list held = tensors.copy(), addresses
        cdef tuple allocation
        try:
            addresses = [tensor.data_ptr() for tensor in tensors]
        except RuntimeError:
            return None
        if not all(addresses) or self.overwrites_an_operand(addresses):
            return None
        for allocation in self.allocations:
            tensor = allocation[0 if lasting else 1](*<tuple>allocation[2])
            held.append(tensor)
            addresses.append(tensor.data_ptr())
        if self.written:
            self.note_writes([tensors[at] for at in self.written])
        (self.program if instead is None else instead).run_on(addresses)
        return [None if place is None else held[place] for place in self.places]


cdef class KnownCall:
    """What a call comes to. `replay` is a RoutedProgram, or a function of a list that answers as its `run` does.

    `order` finds the operands among the call's tensors. `may_overwrite` is asked about the first, if it is given.
    """

    cdef object replay, may_overwrite
    cdef list order

    def __init__(self, replay, list order, may_overwrite):
        self.replay, self.order, self.may_overwrite = replay, order, may_overwrite

    cdef list results(self, list tensors):
        cdef list operands = [tensors[at] for at in self.order]
        if self.may_overwrite is not None and not self.may_overwrite(operands[0]):
            return None
        if type(self.replay) is RoutedProgram:
            return (<RoutedProgram>self.replay).run(operands, False)
        return self.replay(operands)


cdef class Keys:
    """Keys of calls on PyTorch's tensors. `plain` are the classes of those that hold nothing but their elements."""

    cdef object plain, other_plain, dtype

    def __init__(self, tuple plain, type dtype):
        self.plain, self.other_plain = plain
        self.dtype = dtype

    cdef bint add_tensor(self, Key* key, object tensor, bint is_recording) except -1:
        cdef tuple shape, strides
        cdef Py_ssize_t axis
        if type(tensor) is not self.plain and type(tensor) is not self.other_plain:
            return False
        if tensor.is_cpu is not True or tensor.is_neg():
            return False
        try:
            shape, strides = <tuple>tensor.shape, tensor.stride()
        except RuntimeError:  # It is nested or compressed.
            return False
        # PyTorch has only a few dtypes and layouts, which are never freed.
        dtype, layout = tensor.dtype, tensor.layout
        if not (
            add_word(key, <int64_t><PyObject*>dtype + (is_recording and tensor.requires_grad is True))
            and add_word(key, <int64_t><PyObject*>layout) and add_word(key, len(strides))
        ):
            return False
        for axis in range(len(strides)):
            if not (add_word(key, shape[axis]) and add_word(key, strides[axis])):
                return False
        return True

    cdef bint add_argument(self, Key* key, object value, bint is_recording, list tensors) except -1:
        """`tensors` gets each one once."""
        cdef Py_ssize_t at
        if PyObject_TypeCheck(value, <PyTypeObject*>self.plain):
            for at in range(len(tensors)):
                if tensors[at] is value:
                    return add_word(key, ~at)
            tensors.append(value)
            return self.add_tensor(key, value, is_recording)
        return add_word(key, <int64_t><PyObject*>value) if type(value) is self.dtype else add_value(key, value)

    def of_operands(self, subject, values, tensors, bint is_recording):
        """As `cache.key_of(subject, values)`, with the layouts of tensors, and which need a gradient."""
        cdef Key key
        start_key(&key)
        if active_trace() is not None or not (add_word(&key, is_recording) and add_value(&key, values)):
            return None
        for tensor in tensors:
            if not self.add_tensor(&key, tensor, is_recording):
                return None
        return finished_key(&key, subject)


cdef class KnownCalls(Keys):
    """Stands first in the routing mode's `__torch_function__`.

    `context()` gives an odd number while a graph is recorded, another in each state that changes what a call does,
    and None where no call may be cut short. A compiled function that is not among the `handled` is passed on.
    `on_miss(mode, key, tensors, function, types, arguments, options)` makes any other call. Its key may be None.
    """

    cdef object context, on_miss, left_to_pytorch
    cdef frozenset handled

    def __init__(self, tuple plain, type dtype, context, frozenset handled, on_miss, left_to_pytorch):
        super().__init__(plain, dtype)
        self.context, self.handled, self.on_miss, self.left_to_pytorch = context, handled, on_miss, left_to_pytorch

    cdef tuple key_of(self, function, tuple arguments, dict options, list tensors):
        cdef Key key
        context = None if active_trace() is not None else self.context()
        if context is None:
            return None
        cdef int64_t state = context
        start_key(&key)
        add_word(&key, ~state)
        for value in arguments:
            if not self.add_argument(&key, value, state & 1, tensors):
                return None
        if options is not None:
            for name, value in options.items():
                if not (add_word(&key, 0) and add_value(&key, name) and self.add_argument(&key, value, state & 1, tensors)):
                    return None
        return finished_key(&key, function)

    def __call__(self, mode, function, tuple types, tuple arguments, dict options):
        cdef list tensors = [], results
        for kind in types:
            if kind is not self.plain and kind is not self.other_plain:
                return self.on_miss(mode, None, tensors, function, types, arguments, options)
        if type(function) not in COMPILED or function in self.handled:
            key = self.key_of(function, arguments, options, tensors)
            found = None if key is None else find(key)
            if type(found) is KnownCall:
                results = (<KnownCall>found).results(tensors)
                if results is not None:
                    return results[0] if len(results) == 1 else tuple(results)
            if found is not self.left_to_pytorch:
                return self.on_miss(mode, key, tensors, function, types, arguments, options)
        return function(*arguments) if options is None else function(*arguments, **options)
