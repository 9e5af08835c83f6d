from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec

from convdrop._native.memory import Buffer
from convdrop._native.step import Step

_Arguments = ParamSpec("_Arguments")

def active_trace() -> Any: ...
def allocate_in_sight(size: int) -> Buffer: ...

class Tracing:
    def __init__(self, trace: object) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Primitive(Generic[_Arguments]):
    name: str
    prepare: Callable[_Arguments, Step | None]
    writes: Callable[..., Sequence[Any]] | None
    updates: Callable[..., Sequence[Any]] | None
    random: bool
    def __init__(
        self,
        name: str,
        prepare: Callable[_Arguments, Step | None],
        *,
        writes: Callable[..., Sequence[Any]] | None = None,
        updates: Callable[..., Sequence[Any]] | None = None,
        random: bool = False,
    ) -> None: ...
    def __call__(self, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> Any: ...
