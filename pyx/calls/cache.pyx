"""The one cache of prepared work, and its one kind of key. The GIL guards it: no Python code runs inside a change."""

from cpython.object cimport PyObject
from libc.string cimport memcpy

from convdrop._native.runtime cimport kernels_for, workers_for

from numpy import dtype


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL


cdef enum:
    kMostBytes = 32 << 20
    kEntryBytes = 256  # the dict's own share of an entry, and the tuples around it
    kDeepest = 8


MOST_BYTES = kMostBytes

cdef dict entries = {}  # key: (value, bytes), oldest first
cdef int64_t held_bytes = 0


cdef void start_key(Key* key) noexcept:
    """With the settings that steps are prepared for."""
    key.length = 2
    key.words[0], key.words[1] = <int64_t>kernels_for(4), workers_for(1 << 30, 1)


cdef bint add_text(Key* key, str text) except -1:
    cdef Py_ssize_t size = len(text)
    cdef int64_t words = size // 8 + 1
    if not text.isascii() or not add_word(key, size) or key.length + words > kKeyWords:
        return False
    key.length += words
    key.words[key.length - 1] = 0
    memcpy(&key.words[key.length - words], PyUnicode_AsUTF8AndSize(text, &size), size)
    return True


cdef bint add_nested(Key* key, object value, int depth) except -1:
    cdef int overflow = 0
    cdef double real
    cdef int64_t bits
    cdef type kind = type(value)
    if not add_word(key, <int64_t><PyObject*>kind):
        return False
    if kind is int:
        return add_word(key, PyLong_AsLongLongAndOverflow(value, &overflow)) and not overflow
    if isinstance(value, tuple) or kind is list:
        if depth == kDeepest or not add_word(key, len(value)):
            return False
        for item in value:
            if not add_nested(key, item, depth + 1):
                return False
        return True
    if value is None or kind is bool:
        return add_word(key, value is True)
    if kind is float:
        real = value
        memcpy(&bits, &real, sizeof(bits))
        return add_word(key, bits)
    if kind is str:
        return add_text(key, value)
    return isinstance(value, dtype) and value.isbuiltin == 1


cdef bint add_value(Key* key, object value) except -1:
    """False unless the key can stand for all that a call may read from the value. 1, 1.0 and True differ, as do 0 and -0."""
    return add_nested(key, value, 0)


cdef tuple finished_key(const Key* key, object subject):
    return subject, (<const char*>key.words)[:key.length * sizeof(int64_t)]


def key_of(subject, *values):
    """`subject` is compared with `==`. Values are numbers, strings, dtypes, None, and tuples and lists of those.

    None if one is anything else, or they are too many.
    """
    cdef Key key
    start_key(&key)
    for value in values:
        if not add_nested(&key, value, 0):
            return None
    return finished_key(&key, subject)


cpdef object find(tuple key):
    """None if it is not there."""
    entry = entries.get(key)
    return None if entry is None else (<tuple>entry)[0]


def keep(tuple key, value, int64_t size):
    """`size` is the bytes that `value` holds. The oldest entries make room."""
    global held_bytes
    # Freeing a value can run any code, so that waits until the count is right again.
    cdef list dropped = []
    size += kEntryBytes + len(key[1])
    if key in entries:
        dropped.append(entries.pop(key))
        held_bytes -= dropped[0][1]
    if size > kMostBytes:
        return
    if held_bytes + size > kMostBytes:
        # An eighth at a time: finding the oldest entry of a dict takes longer with each one that has been removed.
        for oldest in list(entries):
            if held_bytes + size <= kMostBytes - kMostBytes // 8:
                break
            dropped.append((oldest, entries.pop(oldest)))
            held_bytes -= dropped[-1][1][1]
    entries[key] = value, size
    held_bytes += size


def clear():
    global entries, held_bytes
    dropped = entries
    entries, held_bytes = {}, 0
    del dropped


def count():
    return len(entries)


def truncate(Py_ssize_t length):
    """Drops the newest entries, until that many are left."""
    global held_bytes
    cdef list dropped = []
    while len(entries) > length:
        dropped.append(entries.popitem())
        held_bytes -= dropped[-1][1][1]


def bytes_held():
    return held_bytes
