"""Reductions that are made of those in reductions.py and extremes.py. `dim` is an axis, several, or None for all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from convdrop._core import dtypes
from convdrop._core.arguments import Dims, axes, flag, real
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor
from convdrop._ops.views import cast

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without its overflow."""
    x = as_floats("logsumexp", "input", input)
    summed, keepdim = axes("logsumexp", dim, x.ndim), flag("logsumexp", "keepdim", keepdim)
    largest = x.detach().amax(summed, True) if x.numel() else x.detach().sum(summed, True)
    shift = where(largest.isfinite(), largest, 0)
    total = (x - shift).exp().sum(summed, keepdim)
    return total.log() + shift.reshape(total.shape)


def vector_norm(input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`norm`, in `dtype` if that is given. With `ord=0`, the count stays in the graph, with a gradient of 0."""
    call, x = "vector_norm", as_tensor("vector_norm", "input", input)
    x = as_floats(call, "input", x if dtype is None else cast(x, dtypes.checked(call, dtype)))
    order, summed, keepdim = real(call, "ord", ord), axes(call, dim, x.ndim), flag(call, "keepdim", keepdim)
    return where(x != 0, 1, x.sign().abs()).sum(summed, keepdim) if order == 0 else x.norm(order, summed, keepdim)
