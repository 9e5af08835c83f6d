from collections.abc import Callable
from typing import Any

def forget() -> None: ...

class Repeating:
    def __init__(
        self,
        function: Callable[..., tuple[Any, Any]],
        run_of: Callable[..., Callable[..., bool] | None],
        variable: type,
        array: type,
        storage: type,
        grad_mode: object,
    ) -> None: ...
    def __call__(self, *arguments: Any) -> Any: ...
