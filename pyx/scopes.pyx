"""The two ends of `with` blocks that must undo their work even after Ctrl-C.

CPython raises KeyboardInterrupt as a Python function starts, or as a call returns. So an `__exit__` in Python may
never run, and an `__enter__` in Python may be cut off after its work. Neither can happen to a compiled one.
"""

from cpython.pythread cimport PyThread_get_thread_ident


cdef class GradModeScope:
    """Sets `_state.recording` to `_enabled`. A subclass has those attributes, `_before`, and an empty list `_found`.

    One object may be entered again before it is left, and by several threads at once.
    """

    def __enter__(self):
        state, before = self._state, self._before
        self._found.append((PyThread_get_thread_ident(), state.recording if before is None else before))
        if before is not None:
            self._before = None
        state.recording = self._enabled

    def __exit__(self, *exception):
        cdef list found = self._found
        cdef Py_ssize_t index
        cdef object thread = PyThread_get_thread_ident()
        for index in reversed(range(len(found))):
            if found[index][0] == thread:
                self._state.recording = found.pop(index)[1]
                return
        # A generator entered the block on another thread. This thread's mode was never changed.


cdef class ContextScope:
    """Pushes and pops `_primary`. A subclass has that, `_check_usable()`, and `_explain(error)` for a block that fails."""

    def __enter__(self):
        self._check_usable()
        self._primary.push()

    def __exit__(self, kind, error, traceback):
        self._primary.pop()
        if error is not None:
            self._explain(error)
