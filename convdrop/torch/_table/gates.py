"""The gradients that only select. They are taken in one pass, from what PyTorch itself would save."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch

from convdrop._array import elementwise
from convdrop._backend import active_trace
from convdrop._graph.variable import Variable
from convdrop.torch._audit import Audit
from convdrop.torch._calls.autograd import Gate, run
from convdrop.torch._compat import aten, plain_context
from convdrop.torch._crossing import has_values


def _selected(name: str, bounds: tuple[float, ...], cotangent: Variable, values: Variable) -> list[Variable]:
    return [cotangent._of(elementwise(name, cotangent._array, values._array, *bounds))]


def _gradient(
    in_aten: Callable[..., Any], name: str, bounds: tuple[float, ...], cotangent: torch.Tensor, values: torch.Tensor
) -> Any:
    """ATen's operations have the same bits. They serve where the gradient is differentiated, batched or watched."""
    if torch.is_grad_enabled() or not has_values(cotangent) or (plain_context(Audit) is None and not active_trace()):
        return in_aten(cotangent, values.detach(), *bounds)
    return run(partial(_selected, name, bounds), [cotangent, values], signature=(_selected, (name, bounds)))[0]


def _where_positive(cotangent: torch.Tensor, result: torch.Tensor) -> Any:
    return aten.threshold_backward(cotangent, result, 0)


def _where_between(cotangent: torch.Tensor, values: torch.Tensor, low: float, high: float) -> Any:
    # At a NaN, ATen's vector loop stops the cotangent and its scalar loop does not.
    return aten.hardtanh_backward(cotangent, values.nan_to_num(inf, inf, -inf), low, high)


def above_zero() -> Gate:
    return Gate(partial(_gradient, _where_positive, "where_positive", ()), keeps_result=True)


def between(min_val: float = -1.0, max_val: float = 1.0) -> Gate:
    return Gate(partial(_gradient, _where_between, "where_between", (min_val, max_val)), keeps_result=False)
