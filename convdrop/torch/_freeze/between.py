"""Routes the code that runs between Dynamo's graphs, such as a whole loop that branches on a value."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convdrop.torch import _compat
from convdrop.torch._routing.mode import Routing
from convdrop.torch._scope import run_in_scope
from convdrop.torch._settings import RESIDENT


class _Between(TorchFunctionMode):
    """Dynamo traces through it, and finds that it does nothing. The routing mode itself would stop the trace."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return run_in_scope(self.strict, None, func, *args, **(kwargs or {}))


_compat.never_compile_alone(_Between.__torch_function__)


@contextmanager
def routed_between_graphs(strict: bool) -> Iterator[None]:
    """For the length of a call of the compiled model."""
    mode, routing = _Between(strict), _replaceable_routing()
    try:
        for each in routing:
            _compat.remove_function_mode(each)
        _compat.push_function_mode(mode)
        yield
    finally:
        _compat.remove_function_mode(mode)
        for each in routing:
            _compat.remove_function_mode(each)
            _compat.push_function_mode(each)


def _replaceable_routing() -> list[Routing]:
    """The mode of `enable` or `enabled`, unless that asks for more than routing."""
    is_alone = _compat.function_mode_count() == 1 and not _compat.dispatch_mode_count()
    return [
        each for each in _compat.function_modes() if is_alone and type(each) is Routing and each.settings == RESIDENT
    ]


@contextmanager
def inside_graph() -> Iterator[None]:
    """A graph routes its own calls, and the mode would only slow its looks at each weight."""
    modes = _compat.function_modes()[-1:]
    hidden = [mode for mode in modes if type(mode) is _Between]
    try:
        for mode in hidden:
            _compat.remove_function_mode(mode)
        yield
    finally:
        for mode in hidden:
            _compat.remove_function_mode(mode)
            _compat.push_function_mode(mode)
