"""Watches the operations that reach ATen, which are the ones that convdrop did not compute."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from convdrop.torch import _compat
from convdrop.torch._exact import BY_MEMORY, objection, reads_memory_order
from convdrop.torch._frames import BRIDGE_FOLDER, TORCH_FOLDER, user_line

_LIBRARIES = TORCH_FOLDER, BRIDGE_FOLDER, contextlib.__file__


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
    node = _compat.current_backward_node()
    owner, frame = node and node.name(), inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if (
            not owner
            and code.co_name == "forward"
            and isinstance(module := frame.f_locals.get("self"), torch.nn.Module)
        ):
            owner = type(module).__name__
        if owner or not code.co_filename.startswith(_LIBRARIES):
            return f"{owner or code.co_name} ({user_line(frame)})"
        frame = frame.f_back
    return owner or "PyTorch"


class Audit(_compat.TorchDispatchMode):
    def __init__(self, report: Callable[[Uncovered], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    def judges(self) -> bool:
        """Whether it takes the place of a strict scope's own."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if _compat.is_exporting():
            return func(*args, **options)
        with _compat.without_function_modes():
            # In inference mode an operation such as reshape arrives whole. It is judged by its parts.
            if _compat.is_composite(func):
                return _compat.run_in_parts(self, func, args, options)
            # The backward pass reads memory only in an order that it chose itself.
            by_memory = reads_memory_order(func, args) and _compat.current_backward_node() is None
            result = func(*args, **options)
            reason = BY_MEMORY if by_memory else objection(func, args, options, result)
        if reason is not None:
            self._report(Uncovered(str(func.overloadpacket), _where(), reason))
        return result


def is_audited() -> bool:
    return any(isinstance(mode, Audit) and mode.judges() for mode in _compat.dispatch_modes())
