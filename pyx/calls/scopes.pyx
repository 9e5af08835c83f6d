"""The two ends of `with` blocks that must undo their work even after Ctrl-C.

CPython raises KeyboardInterrupt as a Python function starts, or as a call returns. So an `__exit__` in Python may
never run, and an `__enter__` in Python may be cut off after its work. Neither can happen to a compiled one.
"""

from cpython.pythread cimport PyThread_get_thread_ident


cdef object take_this_threads(list entries):
    """The value of its latest (thread, value). None if a generator entered the block on another thread."""
    cdef Py_ssize_t index
    cdef object thread = PyThread_get_thread_ident()
    for index in reversed(range(len(entries))):
        if entries[index][0] == thread:
            return entries.pop(index)[1]
    return None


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
        before = take_this_threads(self._found)
        if before is not None:
            self._state.recording = before


cdef class ContextScope:
    """Pushes and pops `_primary`. A subclass has that, `_check_usable()`, and `_explain(error)` for a block that fails."""

    def __enter__(self):
        self._check_usable()
        self._primary.push()

    def __exit__(self, kind, error, traceback):
        self._primary.pop()
        if error is not None:
            self._explain(error)


cdef class RepeatedExitScope:
    """Enters what `_scope()` makes. A subclass has that method, and an empty list `_entered`.

    That object's `enter` and `leave` are Python. Its `leave` undoes as much as has been done, and may be repeated.
    One object may be entered again before it is left, and by several threads at once.
    """

    def __enter__(self):
        scope = self._scope()
        try:
            scope.enter()
        except BaseException:
            scope.leave()
            raise
        self._entered.append((PyThread_get_thread_ident(), scope))

    def __exit__(self, *exception):
        scope = take_this_threads(self._entered)
        if scope is not None:
            try:
                scope.leave()
            except BaseException:
                scope.leave()
                raise


cdef class PoppedScope:
    """Takes the top off a stack for the length of a block, with two compiled functions."""

    cdef object take, push, top

    def __init__(self, pop, push):
        self.take, self.push = pop, push

    def __enter__(self):
        self.top = self.take()
        return self.top

    def __exit__(self, *exception):
        self.push(self.top)
