"""The stack of function modes, which see the calls of PyTorch's Python functions."""

from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from convdrop._backend import PoppedScope
from convdrop.torch._compat.checks import NAMES_EXIST, Result, assuming, aten, checking, expect, leaf, torch_C
from convdrop.torch._compat.dynamo import never_compile_alone

with assuming(NAMES_EXIST):
    function_mode_count, function_mode_at = torch_C._len_torch_function_stack, torch_C._get_function_stack_at
    push_function_mode, _pop_function_mode = torch_C._push_on_torch_function_stack, torch_C._pop_torch_function_stack
    without_function_modes = torch_C.DisableTorchFunction  # a `with` block
    _are_subclasses_asked = torch_C._is_torch_function_enabled
    _DEFAULT_DEVICE = torch._GLOBAL_DEVICE_CONTEXT


def function_modes() -> list[Any]:
    return [function_mode_at(at) for at in range(function_mode_count())]


def remove_function_mode(mode: object) -> None:
    """Wherever it is in the stack, and however often."""
    if function_mode_count() == 1 and function_mode_at(0) is mode:
        _pop_function_mode()
    else:
        remove_mode(mode, function_modes(), _pop_function_mode, push_function_mode)


def insert_function_mode(mode: object) -> None:
    """At the bottom, but above the mode of `set_default_device`, which must stay there."""
    above = [each for each in function_modes() if each is not getattr(_DEFAULT_DEVICE, "device_context", None)]
    for _ in above:
        _pop_function_mode()
    for each in (mode, *above):
        push_function_mode(each)


def unrouted(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs it with no function mode on the stack. Unlike in `without_function_modes`, one that it pushes works."""
    modes = function_modes() if function_mode_count() else None
    if modes is None:
        return function(*arguments)
    try:
        for _ in modes:
            _pop_function_mode()
        return function(*arguments)
    finally:
        for mode in modes[function_mode_count() :]:
            push_function_mode(mode)


def remove_mode(mode: object, stack: list[Any], pop: Callable[[], object], push: Callable[[Any], None]) -> None:
    from_first = stack[next((at for at, each in enumerate(stack) if each is mode), len(stack)) :]
    for _ in from_first:
        pop()
    for each in from_first:
        if each is not mode:
            push(each)


def is_silenced(kind: Any) -> bool:
    """Whether PyTorch would now skip this subclass's `__torch_function__`."""
    return not _are_subclasses_asked() or kind.__torch_function__ is torch_C._disabled_torch_function_impl


def is_passed_on(tensor: torch.Tensor) -> bool:
    """Whether a subclass has no more say in this call, neither as a function nor as one of ATen's operations."""
    return is_silenced(type(tensor)) and type(tensor).__torch_dispatch__ is torch_C._disabled_torch_dispatch_impl


class _Globals(dict[str, Any]):
    """A module's globals, as they are now, but for a few."""

    def __init__(self, module: dict[str, Any], **changed: Any) -> None:
        super().__init__({name: module[name] for name in ("__name__", "__file__", "__builtins__")}, **changed)
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


_NO_OVERRIDES = dict.fromkeys(
    ["has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"], lambda *values: False
)


class _TorchWithoutOverrides:
    """`torch.nn.init` reaches those tests through the package."""

    overrides = SimpleNamespace(**{**vars(torch.overrides), **_NO_OVERRIDES})

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@cache
def body_of(function: FunctionType) -> FunctionType:
    """One of PyTorch's Python functions, without the opening test that hands the call to a mode."""

    def inner(cell: CellType) -> CellType:
        # A pooling only chooses between two functions, and it is those that make the test.
        value = cell.cell_contents
        return CellType(body_of(value)) if type(value) is FunctionType and value is not function else cell

    changed = {"torch": _TorchWithoutOverrides()} if function.__module__ == "torch.nn.init" else _NO_OVERRIDES
    names, closure = _Globals(function.__globals__, **changed), tuple(map(inner, function.__closure__ or ()))
    body = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


class _FunctionWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func.__name__)
        return func(*args, **kwargs or {})


def _popped_safely(original: Callable[[], Any]) -> Callable[[], Any]:
    """PyTorch's own block is a generator. After Ctrl-C it may lose the mode, or push it back long after its scope."""

    def popped() -> Any:
        return original() if torch.compiler.is_compiling() else PoppedScope(_pop_function_mode, push_function_mode)

    # Compiled alone, it would take an eager call for a traced one.
    never_compile_alone(popped)
    return popped


with checking("a function mode sees each call once, and the native calls inside torch.nn.functional"):
    torch.overrides._pop_mode_temporarily = _popped_safely(torch.overrides._pop_mode_temporarily)
    _x, _watcher, _before = leaf(1, 2, 2), _FunctionWatcher(), function_modes()
    push_function_mode(_watcher)
    try:
        expect(function_modes(), [*_before, _watcher])
        F.silu(_x), body_of(F.softsign)(_x), body_of(F.max_pool2d)(_x, 1), aten.exp.default(_x)
        body_of(torch.nn.init.constant_)(_x, 1)
    finally:
        remove_function_mode(_watcher)
    _calls = [name for name in _watcher.seen if name != "_set_grad_enabled"]
    expect((_calls, function_modes()), (["silu", "abs", "add", "div", "max_pool2d", "exp.default", "fill_"], _before))
