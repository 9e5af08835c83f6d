"""Watches the operations that reach ATen, which are the ones that convdrop did not compute."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from convdrop.torch._exact import objection

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = (*[f"{Path(file).parent}/" for file in (torch.__file__, __file__)], contextlib.__file__)


class Uncovered(NamedTuple):
    """An operation that runs in PyTorch and may change bits."""

    operation: str
    """ATen's name for it, such as "aten.cumsum"."""
    where: str
    """The module or the step of the backward pass, and the nearest line outside PyTorch."""
    reason: str

    def __str__(self) -> str:
        return f"{self.operation} in {self.where}: {self.reason}"


class UncoveredError(RuntimeError):
    """Under `strict=True`, an operation ran in PyTorch that may change bits."""


def refuse(found: Uncovered) -> None:
    raise UncoveredError(
        f"strict=True refuses {found}. Write it with operations that convdrop.torch routes, or drop strict. "
        "convdrop.torch.coverage(model, example) lists all such operations."
    )


def _where() -> str:
    node = torch._C._current_autograd_node()
    owner, frame = node and node.name(), inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if (
            not owner
            and code.co_name == "forward"
            and isinstance(module := frame.f_locals.get("self"), torch.nn.Module)
        ):
            owner = type(module).__name__
        if not code.co_filename.startswith(_LIBRARIES):
            return f"{owner or code.co_name} ({code.co_filename}:{frame.f_lineno})"
        frame = frame.f_back
    return owner or "PyTorch"


@cache
def _is_composite(operation: Any) -> bool:
    if not torch._C._dispatch_has_kernel(operation.name()):
        return False
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


class Audit(TorchDispatchMode):
    def __init__(self, report: Callable[[Uncovered], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        with torch._C.DisableTorchFunction():
            # In inference mode an operation such as reshape arrives whole. It is judged by its parts.
            if _is_composite(func):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **options)
            result = func(*args, **options)
            reason = objection(func, args, options, result)
        if reason is not None:
            self._report(Uncovered(str(func.overloadpacket), _where(), reason))
        return result


def is_audited() -> bool:
    return any(isinstance(mode, Audit) for mode in _get_current_dispatch_mode_stack())
