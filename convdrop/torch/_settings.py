"""What is in force while a call is routed."""

from collections.abc import Callable
from threading import local
from typing import Any, NamedTuple


class Settings(NamedTuple):
    strict: bool = False
    sample_offset: int = 0
    # Whether the innermost scope began outside the forward of any autograd.Function.
    outside_function: bool = True


class _Routed(local):
    settings = Settings()
    # While _routing/known.py watches a call: a `Ran` for each function of convdrop's that it has run.
    ran: list[Any] | None = None


# The mode sets this for each call that it routes, since PyTorch hides a mode while it runs.
routed = _Routed()

# Those of a mode that `enable` left on a thread's stack, outside any scope. It is known by its identity.
RESIDENT = Settings()


class _Program:
    """What `enable` has asked for, on all threads."""

    is_on = False
    # It is told of each operation that stays in PyTorch.
    report: Callable[[Any], None] | None = None


program = _Program()
