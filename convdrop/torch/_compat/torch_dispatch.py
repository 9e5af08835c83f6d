"""The stack of dispatch modes, which see ATen's operations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from convdrop._graph.locks import fork_safe_lock
from convdrop.torch._compat.checks import NAMES_EXIST, Result, assuming, aten, checking, expect, leaf, torch_C
from convdrop.torch._compat.torch_function import remove_mode, without_function_modes

with assuming(NAMES_EXIST):
    from torch.utils import _python_dispatch
    from torch.utils.flop_counter import _FlopCounterMode

    TorchDispatchMode = _python_dispatch.TorchDispatchMode
    dispatch_mode_count, _dispatch_mode_at = torch_C._len_torch_dispatch_stack, torch_C._get_dispatch_stack_at
    _push_dispatch_mode, _pop_dispatch_mode = torch_C._push_on_torch_dispatch_stack, torch_C._pop_torch_dispatch_stack
    without_dispatch_modes = torch_C._DisableTorchDispatch  # a `with` block
    _COMPOSITE, _CPU = torch_C.DispatchKey.CompositeImplicitAutograd, torch_C.DispatchKey.CPU


def dispatch_modes() -> list[Any]:
    return [_dispatch_mode_at(at) for at in range(dispatch_mode_count())]


def dispatch_flags() -> dict[str, bool]:
    """What entering a dispatch mode tells the compiler."""
    return {name: getattr(_python_dispatch, name) for name in _DISPATCH_FLAGS}


_DISPATCH_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
# The flags are the whole process's, so the first mode to enter saves them and the last to leave restores them.
_entered: set[object] = set()
_flags_outside: dict[str, bool] = {}
_ENTERING = fork_safe_lock()


def insert_dispatch_mode(mode: object) -> None:
    """At the bottom. The compiler's flags are left alone."""
    above = dispatch_modes()
    for _ in above:
        _pop_dispatch_mode(None)
    for each in (mode, *above):
        _push_dispatch_mode(each)


def remove_dispatch_mode(mode: object) -> None:
    remove_mode(mode, dispatch_modes(), lambda: _pop_dispatch_mode(None), _push_dispatch_mode)


def enter_dispatch_mode(mode: Any) -> None:
    """Pushes it and sets the compiler's flags. `leave_dispatch_mode` undoes both."""
    with _ENTERING:
        if not _entered:
            _flags_outside.update(dispatch_flags())
        _entered.add(mode)
        mode.__enter__()


def leave_dispatch_mode(mode: object) -> None:
    """Unlike the mode's `__exit__`, this may follow an entry that was cut short, and may be repeated."""
    remove_dispatch_mode(mode)
    with _ENTERING:
        if _entered == {mode}:
            vars(_python_dispatch).update(_flags_outside)
            if (mirrored := _flags_outside.get("_is_in_any_mode_without_ignore_compile_internals")) is not None:
                _python_dispatch.set_is_in_mode_without_ignore_compile_internals(mirrored)  # type: ignore[attr-defined]
        _entered.discard(mode)


def under_dispatch_mode(mode: object, function: Callable[[], Result]) -> Result:
    try:
        enter_dispatch_mode(mode)
        return function()
    finally:
        try:
            leave_dispatch_mode(mode)
        except BaseException:  # Ctrl-C came in the removal itself.
            leave_dispatch_mode(mode)
            raise


@cache
def is_composite(operation: Any) -> bool:
    """Whether it is only ever made of other operations."""
    name, has_kernel = operation.name(), torch_C._dispatch_has_kernel_for_dispatch_key
    return torch_C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE) and not has_kernel(name, _CPU)


def run_in_parts(mode: object, operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """PyTorch pops a mode while it handles an operation, so it is pushed back to see the parts."""
    try:
        _push_dispatch_mode(mode)
        return operation._op_dk(_COMPOSITE, *arguments, **options)
    finally:
        try:
            remove_dispatch_mode(mode)
        except BaseException:  # Ctrl-C came in the removal itself.
            remove_dispatch_mode(mode)
            raise


def flop_counters() -> list[Any]:
    return [mode for mode in dispatch_modes() if isinstance(mode, _FlopCounterMode)]


@contextmanager
def only_dispatch_modes(modes: Sequence[Any]) -> Iterator[None]:
    with _python_dispatch._disable_current_modes():
        for mode in modes:
            _push_dispatch_mode(mode)
        try:
            yield
        finally:
            for _ in modes:
                _pop_dispatch_mode(None)


def unwatched(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs it out of sight of every mode, and of autograd."""
    with without_function_modes(), without_dispatch_modes(), torch.no_grad():
        return function(*arguments)


class _DispatchWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        return func(*args, **kwargs or {})


with checking("a dispatch mode sees ATen's operations, the parts of composite ones, and nothing that is hidden"):
    _x, _dispatched, _before, _flags = leaf(2), _DispatchWatcher(), dispatch_modes(), dispatch_flags()
    run_in_parts(_dispatched, aten.square.default, [_x], {})
    enter_dispatch_mode(_dispatched)
    try:
        expect(dispatch_modes()[: len(_before) + 1].count(_dispatched), 1)
        with without_dispatch_modes():
            _x.neg()
        with only_dispatch_modes([]):
            _x.neg()
    finally:
        leave_dispatch_mode(_dispatched)
    expect((_dispatched.seen, dispatch_modes(), dispatch_flags()), ([aten.pow.Tensor_Scalar], _before, _flags))
    expect([is_composite(aten.square.default), is_composite(aten.neg.default)], [True, False])
