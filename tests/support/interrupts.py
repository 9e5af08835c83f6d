"""Ctrl-C at each point where CPython can deliver it."""

import _thread
import signal
import sys
from collections import defaultdict
from dis import opname
from itertools import count

import pytest


def _may_deliver(frame, event):
    name = opname[frame.f_code.co_code[frame.f_lasti]]
    return event == "call" or (event == "opcode" and (name.startswith("CALL") or "JUMP_BACKWARD" in name))


def _interrupted_at(point, function):
    """Whether `function` got as far as that point."""
    points, reached = count(), []
    # An exception from the tracer would come where no signal can. So it leaves a real one pending: by a subscript,
    # since the tracer itself would receive it after a call.
    pending = defaultdict(_thread.interrupt_main)

    def trace(frame, event, _):
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if _may_deliver(frame, event) and next(points) == point:
            sys.settrace(None)
            reached.append(point)
            return pending[point]
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
        sys.settrace(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert not reached, f"the interrupt at point {point} was swallowed"
    return False


def at_every_point(function, check, step=1):
    """Runs `function` until each point in turn, and calls `check` after each. Returns the number of interrupts."""
    require_whole_with_blocks()
    return _at_every_point(function, check, step)


def require_whole_with_blocks():
    if sys.version_info >= (3, 14) and _leaves_a_plain_lock_held():
        pytest.skip("in this Python, Ctrl-C can skip the exit of any `with` block: python/cpython#148874")


def _leaves_a_plain_lock_held():
    lock, held = _thread.allocate_lock(), []

    def block():
        with lock:
            pass

    _at_every_point(block, lambda: lock.locked() and held.append(lock.release()), 1)
    return bool(held)


def _at_every_point(function, check, step):
    function()  # fills the caches, so that every run takes one path
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for runs, point in enumerate(count(0, step)):
            interrupted = _interrupted_at(point, function)
            check()
            if not interrupted:
                return runs
    finally:
        signal.signal(signal.SIGINT, handler)
