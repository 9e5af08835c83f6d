"""`enable` and `disable`: routing for every thread and worker process of a program."""

import multiprocessing.spawn
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from convdrop._core.arguments import flag
from convdrop.torch import _compat
from convdrop.torch._audit import Audit, Uncovered, refuse
from convdrop.torch._routing.mode import Routing, active_mode
from convdrop.torch._settings import RESIDENT, program

Report = Callable[[Uncovered], None]
# PyTorch 2.8 frees a dispatch mode that it pops, as to print a tensor, unless something else holds it.
_held = threading.local()


class _ResidentAudit(Audit):  # type: ignore[no-untyped-call]
    """Another thread's cannot be taken off its stack, so it falls silent."""

    def __init__(self) -> None:
        super().__init__(lambda found: program.report and program.report(found))

    def judges(self) -> bool:
        return program.report is refuse


def enable(strict: bool = False) -> None:
    """Routes the whole program until `disable()`: this thread, and the threads and worker processes that it starts.

    With `strict`, an operation that stays in PyTorch and may change bits raises `UncoveredError`.
    """
    enable_with(refuse if flag("enable", "strict", strict) else None)


def enable_with(report: Report | None) -> None:
    """`report` is told of what stays in PyTorch. It is pickled for each worker that is spawned."""
    mode = active_mode()
    if mode is not None and not mode.is_resident:
        raise RuntimeError(
            "enable: it is called inside enabled() or a converted model's method, whose end would undo it. "
            "Call it at the start of the program."
        )
    _follow_threads_and_processes()
    # `python -m convdrop run` keeps its own report, unless the program asks for more.
    program.is_on, program.report = True, report or (None if program.report is refuse else program.report)
    _join()


def disable() -> None:
    """Ends what `enable()` began, on every thread. Converted models and `enabled()` blocks stay routed."""
    program.is_on, program.report = False, None
    _leave()


def _join() -> None:
    """Its modes go under any that a `with` block has pushed, since that block will pop the topmost."""
    if active_mode() is None:
        _compat.insert_function_mode(Routing(RESIDENT))
    if program.report and not any(type(mode) is _ResidentAudit for mode in _compat.dispatch_modes()):
        _held.audit = _ResidentAudit()
        _compat.insert_dispatch_mode(_held.audit)


def _leave() -> None:
    mode = active_mode()
    if mode is not None and mode.settings is RESIDENT:
        _compat.remove_function_mode(mode)
    for audit in [each for each in _compat.dispatch_modes() if type(each) is _ResidentAudit]:
        _compat.remove_dispatch_mode(audit)


class _EnablesAsItLoads:
    def __reduce__(self) -> tuple[Any, ...]:
        return enable_with, (program.report,)


@cache
def _follow_threads_and_processes() -> None:
    """PyTorch's modes belong to a thread. Only a fork carries them along."""
    start, preparation = threading.Thread.start, multiprocessing.spawn.get_preparation_data

    @wraps(start)
    def start_routed(thread: threading.Thread) -> None:
        if program.is_on and thread.ident is None:
            vars(thread)["run"] = _routed(thread, thread.run)
        start(thread)

    @wraps(preparation)
    def routed_preparation(name: str) -> dict[str, Any]:
        # The child unpickles this before it imports the main module.
        return {**preparation(name), **({"convdrop": _EnablesAsItLoads()} if program.is_on else {})}

    threading.Thread.start = start_routed  # type: ignore[method-assign, assignment]
    multiprocessing.spawn.get_preparation_data = routed_preparation


def _routed(thread: threading.Thread, run: Callable[[], None]) -> Callable[[], None]:
    def routed_run() -> None:
        del vars(thread)["run"]
        try:
            _join()
            run()
        finally:
            _leave()

    return routed_run
