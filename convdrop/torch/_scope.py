"""The span of code in which PyTorch's functions are routed."""

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from types import FunctionType
from typing import Any, Self

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode, redispatch_function

from convdrop._arguments import count, flag
from convdrop.torch._audit import Audit, is_audited, refuse
from convdrop.torch._route import PLAIN, follow
from convdrop.torch._settings import Settings, routed
from convdrop.torch._shortcuts import SHORTCUTS
from convdrop.torch._table import ROUTES

_stack_size, _stack_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_is_outside_function = torch._C._is_fwd_grad_enabled


def _calls_routes(function: Any) -> bool:
    """Whether it is written in Python, on top of the native functions of the table."""
    return type(function) is FunctionType and (
        function.__module__ == "torch.nn.functional" or function in (torch.norm, torch.Tensor.norm)
    )


class _Routing(TorchFunctionMode):
    """A thread has at most one on its stack. An inner scope changes the settings, and puts them back."""

    settings = Settings()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        shortcut = SHORTCUTS.get(func)
        call = shortcut and shortcut(*args, **options)
        native, arguments, keywords = (*call, {}) if call else (func, args, options)
        route = ROUTES.get(native)
        if route is not None:
            routed.settings = self.settings
            result = follow(native.__name__, route, arguments, keywords)
            if result is not NotImplemented:
                return result
        if (call or route is None) and _calls_routes(func) and all(each in PLAIN for each in types):
            # PyTorch would run the body without this mode.
            with self:
                return redispatch_function(func, types, args, options)  # type: ignore[no-untyped-call]
        return func(*args, **options)


def _active_mode() -> _Routing | None:
    for at in range(_stack_size()):
        mode = _stack_at(at)
        if type(mode) is _Routing:
            return mode
    return None


def is_in_scope(strict: bool) -> bool:
    """True only if entering another `Scope` would change nothing."""
    mode = _stack_at(0) if _stack_size() else None
    if type(mode) is not _Routing:
        return False
    is_strict, _, outside_function = mode.settings
    return is_strict >= strict and outside_function == _is_outside_function()


class Scope:
    """Entered once, by one thread."""

    __slots__ = ("_before", "_entered", "_mode", "_sample_offset", "_strict")

    def __init__(self, strict: bool, sample_offset: int | None) -> None:
        self._strict, self._sample_offset = strict, sample_offset

    def __enter__(self) -> None:
        mode = _active_mode()
        self._entered: list[Any] = []
        if mode is None:
            mode = _Routing()
            self._entered.append(mode.__enter__())  # type: ignore[no-untyped-call]
        self._mode, self._before = mode, mode.settings
        strict, offset, _ = mode.settings
        if self._strict and not strict and not is_audited():
            self._entered.append(Audit(refuse).__enter__())  # type: ignore[no-untyped-call]
        offset = offset if self._sample_offset is None else self._sample_offset
        mode.settings = Settings(strict or self._strict, offset, _is_outside_function())

    def __exit__(self, *exception: object) -> None:
        self._mode.settings = self._before
        for mode in reversed(self._entered):
            mode.__exit__(*exception)


class enabled(ContextDecorator):
    """A `with` block or decorator in which this thread's PyTorch calls go through convdrop.

    With `strict`, an operation that stays in PyTorch and may change bits raises `UncoveredError`.
    `sample_offset` is the number of samples before this shard of the batch: dropout then draws the masks that these
    samples have in the whole batch. Both carry on into inner blocks and converted models.
    """

    def __init__(self, *, strict: bool = False, sample_offset: int | None = None) -> None:
        self._strict = flag("enabled", "strict", strict)
        self._sample_offset = None if sample_offset is None else count("enabled", "sample_offset", sample_offset)
        self._scopes: list[Scope] = []

    def _recreate_cm(self) -> Self:
        # A decorated function may run on several threads at once.
        return type(self)(strict=self._strict, sample_offset=self._sample_offset)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        self._scopes.append(Scope(self._strict, self._sample_offset))
        self._scopes[-1].__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *exception: object) -> None:
        self._scopes.pop().__exit__(*exception)


def _carrying_the_scope(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpointed function runs again in the backward pass, where it must be routed just as it was at first."""

    def carrying(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        mode = _active_mode()
        if mode is not None:
            function = enabled(strict=mode.settings.strict, sample_offset=mode.settings.sample_offset)(function)
        return checkpoint(function, *arguments, **options)

    return carrying


# Checkpointing carries the generator and autocast into the backward pass, but no mode, and it has no hook for one.
_checkpoints: Any = torch.utils.checkpoint
_checkpoints.CheckpointFunction.apply = staticmethod(_carrying_the_scope(_checkpoints.CheckpointFunction.apply))
_checkpoints._checkpoint_without_reentrant_generator = _carrying_the_scope(
    _checkpoints._checkpoint_without_reentrant_generator
)
