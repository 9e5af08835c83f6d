"""The `TorchFunctionMode` that hands each of PyTorch's calls to its route or its rewrite."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from convdrop._backend import Key, KnownCalls
from convdrop._program.calls import is_due
from convdrop.torch import _compat
from convdrop.torch._audit import Audit
from convdrop.torch._calls.binding import Arguments, Options, first_by_position
from convdrop.torch._calls.route import follow
from convdrop.torch._compat import function_mode_at, function_mode_count, is_exporting
from convdrop.torch._crossing import PLAIN
from convdrop.torch._routing import known, scales
from convdrop.torch._routing.lookup import DIFFERENTIATE, HANDLED, calls_natives, handler_of, unpatched
from convdrop.torch._settings import RESIDENT, Settings, program, routed


def _calls_routes(function: Any) -> bool:
    """The backward pass may run the program's own code."""
    return calls_natives(function) or (program.is_on and type(function) is FunctionType and function in DIFFERENTIATE)


class Routing(TorchFunctionMode):
    """A thread has at most one on its stack. An inner scope changes the settings, and puts them back."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.is_resident = settings, settings is RESIDENT

    def is_idle(self) -> bool:
        """`disable` cannot take the mode off another thread's stack."""
        return self.settings is RESIDENT and not program.is_on

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling() or (self.is_resident and self.is_idle()):
            return self._uncompiled(func, types, args, kwargs or {})
        return _known_calls(self, func, types, args, kwargs)

    def on_miss(
        self, key: Key | None, tensors: list[Any], func: Any, types: Any, args: tuple[Any, ...], kwargs: Options | None
    ) -> Any:
        options = kwargs or {}
        if key and func in scales.FUNCTIONS:
            result = scales.scaled(key, tensors, func, args, options, partial(self._route, func, types, args, options))
            if result is not None:
                return result
        if key and (handler_of(func) or calls_natives(func)) and options.get("out") is None and is_due(key):
            watching = _Watching(self.settings)
            call = partial(watching.__torch_function__, func, types, args, options)
            return known.learned(key, tensors, call, watching.functions)
        return self._route(func, types, args, options)

    def _route(self, func: Any, types: Sequence[type], args: tuple[Any, ...], options: Options) -> Any:
        # A tensor subclass is looked at later. This is a stranger, such as the proxy of a symbolic trace.
        if types and not all(issubclass(each, torch.Tensor) for each in types):
            return func(*args, **options)
        if (self.is_resident and self.is_idle()) or is_exporting():
            return func(*args, **options)
        handler = handler_of(func)
        if types and (handler is not None or _calls_routes(func)):
            # A subclass has its say first. If it passes the call on, that comes back to this mode.
            for kind in [each for each in types if each not in PLAIN and not _compat.is_silenced(each)]:
                result = self._inside(kind.__torch_function__, (func, types, args, options), {})  # type: ignore[attr-defined]
                if result is not NotImplemented:
                    return result
        if handler is not None:
            name, route, rewrite = handler
            routed.settings = self.settings
            result = NotImplemented if route is None else follow(name, route, args, options)
            if result is NotImplemented and rewrite is not None:
                result = (
                    rewrite(self._inside, args, options) if args else rewrite(self._inside, *first_by_position(options))
                )
            if result is not NotImplemented:
                return result
        elif _calls_routes(func):
            return self._inside(_compat.body_of(unpatched(func)), args, options)
        return func(*args, **options)

    _uncompiled = torch.compiler.disable(_route)  # type: ignore[no-untyped-call]

    def _inside(self, function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
        """Runs `function` under this mode, which PyTorch has taken off the stack for the length of the call."""
        try:
            _compat.push_function_mode(self)
            return function(*arguments, **options)
        finally:
            try:
                _compat.remove_function_mode(self)
            except BaseException:  # Ctrl-C came in the removal itself.
                _compat.remove_function_mode(self)
                raise


class _Watching(Routing):
    """Stands in for the mode during one call, and notes the functions that reach it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.functions: list[Any] = []

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.functions.append(func)
        return self._route(func, types, args, kwargs or {})


_context = partial(_compat.plain_context, Audit)
_known_calls = KnownCalls(PLAIN, torch.dtype, _context, HANDLED, Routing.on_miss, known.LEFT_TO_PYTORCH)


def active_mode() -> Routing | None:
    for at in range(function_mode_count()):
        mode = function_mode_at(at)
        if type(mode) is Routing:
            return mode
    return None


_compat.never_compile_below(Routing.__torch_function__)
