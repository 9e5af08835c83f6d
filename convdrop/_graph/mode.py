"""Whether operations record a graph. Each thread has its own answer."""

import sys
from contextlib import ContextDecorator
from dis import opname
from threading import local
from types import FrameType
from typing import Any

from convdrop._backend import GradModeScope
from convdrop._core.arguments import flag


class _State(local):
    recording = True


state = _State()


def is_grad_enabled() -> bool:
    """Whether this thread records operations for differentiation."""
    return state.recording


class Recording(GradModeScope, ContextDecorator):
    _state = state
    _before: bool | None = None  # the mode to go back to, where it has been changed ahead of the block

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._found: list[tuple[int, bool]] = []


class no_grad(Recording):
    """A `with` block or decorator in which this thread records no graph."""

    def __init__(self) -> None:
        self._enabled, self._found = False, []


class enable_grad(Recording):
    """A `with` block or decorator in which this thread records a graph, even inside `no_grad`."""

    def __init__(self) -> None:
        self._enabled, self._found = True, []


def _enters_the_result(caller: FrameType) -> bool:
    """Whether the call that a frame is making is the subject of a `with`. False is always a safe answer."""
    code = caller.f_code.co_code
    for at in range(caller.f_lasti + 2, len(code), 2):
        if opname[code[at]] not in ("CACHE", "COPY"):
            return opname[code[at]] in ("BEFORE_WITH", "LOAD_SPECIAL")
    return False


class set_grad_enabled(Recording):
    """Sets at once whether this thread records a graph. As a `with` block or decorator, it sets that only inside."""

    def __init__(self, mode: bool) -> None:
        self._enabled, self._found = flag("set_grad_enabled", "mode", mode), []
        # Ctrl-C can come between this call and the start of a block, and nothing would then undo the change.
        if not _enters_the_result(sys._getframe(1)):
            self._before, state.recording = state.recording, self._enabled

    def __call__(self, function: Any) -> Any:
        if self._before is not None:
            state.recording, self._before = self._before, None
        return super().__call__(function)
