from collections.abc import Callable
from typing import Any

from convdrop._native.step import Step

class CachedCall:
    def __init__(
        self, program: Step, size: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: object
    ) -> None: ...

class Caller:
    def __init__(
        self,
        on_miss: Callable[..., Any],
        grad_mode: object,
        backend: object,
        storage: type,
        array: type,
        variable: type,
    ) -> None: ...
    def __call__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any: ...
