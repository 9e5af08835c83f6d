"""Whether operations record a graph. Each thread has its own answer."""

from contextlib import ContextDecorator
from threading import local
from typing import Any, Self

from convdrop._arguments import flag


class _State(local):
    recording = True


state = _State()


def is_grad_enabled() -> bool:
    """Whether this thread records operations for differentiation."""
    return state.recording


class Recording(ContextDecorator):
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._found: list[bool] = []

    def _recreate_cm(self) -> Self:
        # A decorated function may run on several threads at once.
        fresh = object.__new__(type(self))
        Recording.__init__(fresh, self._enabled)
        return fresh

    def __enter__(self) -> None:
        self._found.append(state.recording)
        state.recording = self._enabled

    def __exit__(self, *exception: object) -> None:
        state.recording = self._found.pop()


class no_grad(Recording):
    """A `with` block or decorator in which this thread records no graph."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(Recording):
    """A `with` block or decorator in which this thread records a graph, even inside `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class set_grad_enabled(Recording):
    """Sets at once whether this thread records a graph. As a `with` block or decorator, it sets that only inside."""

    def __init__(self, mode: bool) -> None:
        super().__init__(flag("set_grad_enabled", "mode", mode))
        self._before: bool | None = state.recording
        state.recording = mode

    def _undo(self) -> None:
        if getattr(self, "_before", None) is not None:
            state.recording, self._before = bool(self._before), None

    def __enter__(self) -> None:
        self._undo()
        super().__enter__()

    def __call__(self, function: Any) -> Any:
        self._undo()
        return super().__call__(function)
