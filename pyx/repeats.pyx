"""Repeats a convolution that records no graph, without running any Python.

A large kernel evicts the interpreter from the caches. The checks and the wrapping of the next call then take over
0.1 ms, which is as long as a small layer. So the first call with given layouts and arguments leaves a Recipe.
"""

from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t

from convdrop._native.memory cimport Buffer, allocate
from convdrop._native.runtime cimport kernels_for, workers_for


cdef extern from "Python.h":
    """
    #include <structmember.h>
    static Py_ssize_t slot_offset(PyObject* member) { return ((PyMemberDescrObject*)member)->d_member->offset; }
    """
    Py_ssize_t slot_offset(object member)
    object PyType_GenericAlloc(PyTypeObject* kind, Py_ssize_t items)
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1


cdef enum:
    kKeyWords = 96
    kMostRecipes = 1024
    kMostSlots = 16
    kMostOperands = 3


cdef struct Key:
    int length
    int64_t words[kKeyWords]


cdef struct Slots:
    # Where the fields of a Variable, an Array and a Storage lie.
    Py_ssize_t array, requires_grad
    Py_ssize_t storage, address, shape, strides, dtype
    Py_ssize_t backend, owner


cdef dict recipes = {}


def forget():
    """For when the plans change."""
    recipes.clear()


cdef inline PyObject** slot(object holder, Py_ssize_t offset) noexcept:
    return <PyObject**>(<char*><PyObject*>holder + offset)


cdef inline object read(object holder, Py_ssize_t offset):
    if slot(holder, offset)[0] == NULL:
        raise AttributeError(f"a {type(holder).__name__} was used before its __init__ had run")
    return <object>slot(holder, offset)[0]


cdef inline void write(object holder, Py_ssize_t offset, object value) noexcept:
    cdef PyObject* before = slot(holder, offset)[0]
    Py_INCREF(value)
    slot(holder, offset)[0] = <PyObject*>value
    Py_XDECREF(before)


cdef class Mould:
    """Makes shallow copies of an object with slots, as it is now, but for the slots that are `left_out`."""

    cdef type kind
    cdef tuple values
    cdef Py_ssize_t offsets[kMostSlots]

    def __init__(self, model, *left_out):
        self.kind = type(model)
        names = [name for base in self.kind.__mro__[:-1] for name in base.__slots__ if name not in (*left_out, "__weakref__")]
        self.values = tuple([getattr(model, name) for name in names])
        self.offsets = [slot_offset(getattr(self.kind, name)) for name in names] + [0] * (kMostSlots - len(names))

    cdef object cast(self):
        cdef Py_ssize_t index
        made = PyType_GenericAlloc(<PyTypeObject*>self.kind, 0)
        for index in range(len(self.values)):
            write(made, self.offsets[index], self.values[index])
        return made


cdef class Recipe:
    cdef object run
    cdef int64_t size
    cdef Mould tensor, array, storage
    cdef list named  # keeps alive what the key names by its address


cdef inline bint add_word(Key* key, int64_t word) noexcept:
    if key.length == kKeyWords:
        return False
    key.words[key.length] = word
    key.length += 1
    return True


cdef inline bint add_identity(Key* key, object value) noexcept:
    return add_word(key, <int64_t><PyObject*>value)


cdef bint add_integer(Key* key, object value) except -1:
    """Only an `int` will do: 1.0 and True equal 1, and have to be refused."""
    cdef int overflow = 0
    return type(value) is int and add_word(key, PyLong_AsLongLongAndOverflow(value, &overflow)) and not overflow


cdef bint add_argument(Key* key, object value) except -1:
    """False unless the key can stand for all that a call may read from the value."""
    if not add_identity(key, type(value)):
        return False
    if type(value) is tuple or type(value) is list:
        if not add_word(key, len(value)):
            return False
        for item in value:
            if not add_integer(key, item):
                return False
        return True
    if value is None or type(value) is str:
        return add_identity(key, value)
    return add_integer(key, value)


cdef class Repeating:
    """Stands for `function`, which returns a new tensor, and None or the arguments for `run_of` that lead to its plan.

    Its first arguments are that plan's operands, in order. Only their layouts may matter to it, and not their values.
    """

    cdef object function, run_of, grad_mode
    cdef type variable
    cdef Slots slots

    def __init__(self, function, run_of, type variable, type array, type storage, grad_mode):
        self.function, self.run_of, self.variable, self.grad_mode = function, run_of, variable, grad_mode
        self.slots = Slots(
            slot_offset(variable._array), slot_offset(variable._requires_grad),
            slot_offset(array.storage), slot_offset(array.address), slot_offset(array.shape), slot_offset(array.strides),
            slot_offset(array.dtype), slot_offset(storage.backend), slot_offset(storage.owner),
        )

    cdef bytes key_of(self, tuple arguments, list arrays):
        """None if the call cannot be repeated. It adds the operands to `arrays`."""
        cdef Slots* slots = &self.slots
        cdef Key key
        cdef bint leading = True
        key.length = 3
        key.words[0], key.words[1], key.words[2] = <int64_t><PyObject*>self, <int64_t>kernels_for(4), workers_for(1 << 30, 1)
        for value in arguments:
            leading = leading and len(arrays) < kMostOperands and PyObject_TypeCheck(value, <PyTypeObject*>self.variable)
            if not leading:
                if not add_argument(&key, value):
                    return None
                continue
            if read(value, slots.requires_grad) and self.grad_mode.recording:
                return None
            array = read(value, slots.array)
            arrays.append(array)
            if not (
                add_identity(&key, read(array, slots.dtype)) and add_identity(&key, read(read(array, slots.storage), slots.backend))
                and add_argument(&key, read(array, slots.shape)) and add_argument(&key, read(array, slots.strides))
            ):
                return None
        return (<char*>key.words)[:key.length * sizeof(int64_t)] if len(arrays) >= 2 else None

    cdef object follow(self, Recipe recipe, list arrays):
        """None if the plan gave up."""
        cdef Slots* slots = &self.slots
        cdef Buffer memory = allocate(recipe.size)
        cdef object address = <size_t>memory.data
        first, second = read(arrays[0], slots.address), read(arrays[1], slots.address)
        if len(arrays) == kMostOperands:
            exact = recipe.run(address, first, second, read(arrays[2], slots.address), read(arrays[2], slots.strides)[0])
        else:
            exact = recipe.run(address, first, second)
        if not exact:
            return None
        storage, array, tensor = recipe.storage.cast(), recipe.array.cast(), recipe.tensor.cast()
        write(storage, slots.owner, memory)
        write(array, slots.storage, storage)
        write(array, slots.address, address)
        write(tensor, slots.array, array)
        return tensor

    def __call__(self, *arguments):
        cdef list arrays = []
        cdef bytes key = self.key_of(arguments, arrays)
        recipe = None if key is None else recipes.get(key)
        result = None if recipe is None else self.follow(<Recipe>recipe, arrays)
        if result is not None:
            return result
        result, done = self.function(*arguments)
        run = None if key is None or done is None else self.run_of(*done)
        # Another thread may have changed a list or a setting meanwhile.
        if run is not None and key == self.key_of(arguments, []):
            remember(key, result, run, [self, *arguments[len(arrays):]])
        return result


cdef remember(bytes key, result, run, list named):
    cdef Recipe recipe = Recipe.__new__(Recipe)
    array = result._array
    recipe.run, recipe.size, recipe.named = run, array.size * array.dtype.itemsize, named
    recipe.tensor, recipe.array = Mould(result, "_array"), Mould(array, "storage", "address")
    recipe.storage = Mould(array.storage, "owner")
    if len(recipes) >= kMostRecipes:
        recipes.clear()
    recipes[key] = recipe
