"""The same step in place on many sets of PyTorch's tensors, as one `Backend.update`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from convdrop._backend import active_trace
from convdrop._backend.protocol import Column, Statement
from convdrop._core.layout import may_overlap
from convdrop._ops.updates import update_rows
from convdrop.torch import _compat
from convdrop.torch._calls.autograd import is_recorded
from convdrop.torch._calls.half import WIDE
from convdrop.torch._calls.route import is_ours, may_overwrite
from convdrop.torch._crossing import PLAIN, in_stream_order, to_array

Tensors = Sequence[torch.Tensor]
# It works on one row, of either library's tensors or of `Noted` ones.
Step = Callable[..., Any]
# The tensors in a row of AMSGrad's, which has the most. Temporaries are numbered from here.
_MOST_COLUMNS = 5


class Noted:
    """Stands for a tensor in a step, and notes what is done to it as the statements of an update."""

    def __init__(self, statements: list[Statement], number: int) -> None:
        self.statements, self.column = statements, Column(number)

    def assign(self, name: str, *operands: Self | float) -> Self:
        columns = [each.column if isinstance(each, Noted) else each for each in operands]
        self.statements.append((name, self.column, tuple(columns)))
        return self

    def _new(self, name: str, *operands: Any) -> "Noted":
        return Noted(self.statements, _MOST_COLUMNS + len(self.statements)).assign(name, self, *operands)

    def __neg__(self) -> "Noted":
        return self._new("neg")

    def sqrt(self) -> "Noted":
        return self._new("sqrt")

    def add(self, other: Self, alpha: float) -> "Noted":
        return self._new("add_scaled", other, alpha)

    def add_(self, other: Self | float, alpha: float = 1) -> Self:
        return self.assign("add_scaled", self, other, alpha)

    def mul_(self, other: Self | float) -> Self:
        return self.assign("mul", self, other)

    def div_(self, other: Self | float) -> Self:
        return self.assign("div", self, other)

    def copy_(self, other: Self) -> Self:
        return self.assign("copy", other)

    def lerp_(self, end: Self, weight: float) -> Self:
        return self.assign("lerp", self, end, weight)

    def addcmul_(self, a: Self, b: Self, value: float = 1) -> Self:
        return self.assign("addcmul", self, a, b, value)

    def addcdiv_(self, a: Self, b: Self, value: float = 1) -> Self:
        return self.assign("addcdiv", self, a, b, value)


def _may_overlap(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and may_overlap(tuple(tensor.shape), tensor.stride())


def _suits_an_update(rows: Sequence[Tensors]) -> bool:
    """A dispatch mode, such as that of `record`, must see each parameter's step."""
    tensors, device = [each for row in rows for each in row], rows[0][0].device
    are_alike = all(
        type(each) in PLAIN and (each.dtype, each.shape, each.device) == (row[0].dtype, row[0].shape, device)
        for row in rows
        for each in row
    )
    if not (are_alike and is_ours(tensors)) or _compat.dispatch_mode_count() or active_trace() or is_recorded(tensors):
        return False
    are_wide = all(row[0].dtype in WIDE for row in rows)
    return (
        are_wide
        and device.type in ("cpu", "cuda")
        and all(may_overwrite(each) and not _may_overlap(each) for each in tensors)
    )


def updated_at_once(step: Step, rows: Sequence[Tensors]) -> bool:
    """False if nothing was done, and the step must be routed on each row."""
    with _compat.without_function_modes():
        if not _suits_an_update(rows):
            return False
        statements = list[Statement]()
        step(*[Noted(statements, at) for at in range(len(rows[0]))])
        written = {target.number for _, target, _ in statements}
        torch.autograd.graph.increment_version([each for row in rows for at, each in enumerate(row) if at in written])
        with in_stream_order(rows[0][0]):
            update_rows(tuple(statements), [tuple([to_array(each, False) for each in row]) for row in rows])
    return True
