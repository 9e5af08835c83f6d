"""The span of code in which PyTorch's functions are routed."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from convdrop._backend import MethodInScope, RepeatedExitScope
from convdrop._core.arguments import count, flag
from convdrop.torch import _compat
from convdrop.torch._audit import Audit, is_audited, refuse
from convdrop.torch._compat import function_mode_at, function_mode_count, is_outside_function
from convdrop.torch._routing.mode import Routing, active_mode
from convdrop.torch._settings import RESIDENT, Settings
from convdrop.torch._suspended import SUSPENDED, resumed_through

Function = TypeVar("Function", bound=Callable[..., Any])

method_in_scope = MethodInScope(function_mode_count, function_mode_at, Routing, RESIDENT, is_outside_function)


class Scope:
    """Entered once, by one thread. `leave` undoes as much of `enter` as has run, and may be repeated."""

    __slots__ = ("_audit", "_before", "_mode", "_outer", "_sample_offset", "_strict")

    def __init__(self, strict: bool, sample_offset: int | None) -> None:
        self._strict, self._sample_offset = strict, sample_offset
        self._outer = active_mode()
        self._mode = self._outer or Routing(Settings())
        self._before = self._mode.settings
        self._audit = None
        if strict and not self._before.strict and not is_audited():
            self._audit = Audit(refuse)

    def enter(self) -> None:
        strict, offset, _ = self._before
        offset = offset if self._sample_offset is None else self._sample_offset
        self._mode.settings = Settings(strict or self._strict, offset, is_outside_function())
        if self._outer is None:
            _compat.push_function_mode(self._mode)
        if self._audit is not None:
            _compat.enter_dispatch_mode(self._audit)

    def leave(self) -> None:
        self._mode.settings = self._before
        if self._audit is not None:
            _compat.leave_dispatch_mode(self._audit)
        if self._outer is None:
            _compat.remove_function_mode(self._mode)


def run_in_scope(
    strict: bool, sample_offset: int | None, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    """If `function` makes a generator or a coroutine, each of its steps runs in such a scope too."""
    if is_dynamo_compiling():
        return _uncompiled_run(strict, sample_offset, function, *arguments, **options)
    scope = Scope(strict, sample_offset)
    try:
        scope.enter()
        result = function(*arguments, **options)
    finally:
        try:
            scope.leave()
        except BaseException:  # Ctrl-C came in the leaving itself.
            scope.leave()
            raise
    return in_steps(strict, sample_offset, result) if type(result) in SUSPENDED else result


_uncompiled_run = torch.compiler.disable(run_in_scope)  # type: ignore[no-untyped-call]


def in_steps(strict: bool, sample_offset: int | None, suspended: Any) -> Any:
    def run(step: Callable[..., Any], *arguments: Any) -> Any:
        # In a list, so that a generator that is yielded is not wrapped as well.
        return run_in_scope(strict, sample_offset, lambda: [step(*arguments)])[0]

    return resumed_through(run, suspended)


class enabled(RepeatedExitScope):
    """A `with` block or decorator in which this thread's PyTorch calls go through convdrop.

    With `strict`, an operation that stays in PyTorch and may change bits raises `UncoveredError`.
    `sample_offset` is the number of samples before this shard of the batch: dropout then draws the masks that these
    samples have in the whole batch. Both carry on into inner blocks and converted models.
    """

    # Dynamo in PyTorch 2.11 warns if it meets the compiled one.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __new__(cls, *, strict: bool = False, sample_offset: int | None = None) -> "enabled":
        return super().__new__(cls)

    def __init__(self, *, strict: bool = False, sample_offset: int | None = None) -> None:
        self._strict = flag("enabled", "strict", strict)
        self._sample_offset = None if sample_offset is None else count("enabled", "sample_offset", sample_offset)
        self._entered: list[tuple[int, Scope]] = []

    def __call__(self, func: Function) -> Function:
        @wraps(func)
        def in_scope(*arguments: Any, **options: Any) -> Any:
            return run_in_scope(self._strict, self._sample_offset, func, *arguments, **options)

        return cast(Function, in_scope)

    def _scope(self) -> Scope:
        return Scope(self._strict, self._sample_offset)


def _in_this_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpointed function runs again in the backward pass, where it must be routed just as it was at first."""
    mode = active_mode()
    if mode is None or mode.is_idle():
        return function
    return partial(run_in_scope, mode.settings.strict, mode.settings.sample_offset, function)


for _function in (Scope.enter, Scope.leave, run_in_scope, enabled._scope):
    _compat.never_compile_below(_function)
_compat.wrap_recomputations(_in_this_scope)
