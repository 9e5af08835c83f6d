"""Sums, and what is made of them. `dim` is an axis, several, or None for all."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, isinf
from typing import TYPE_CHECKING, Any

from convdrop._core.arguments import Dims, axes, axis, flag, real
from convdrop._core.dtypes import bool_, int64
from convdrop._core.layout import Shape
from convdrop._functions.arithmetic import where
from convdrop._functions.extremes import amax, amin
from convdrop._functions.operands import as_floats, as_tensor, input_in_dtype
from convdrop._functions.shapes import without_axes
from convdrop._graph.mode import state
from convdrop._ops import arithmetic as ops
from convdrop._ops import moments
from convdrop._ops.views import cast, record_sum, sum_axes

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum, in `dtype` if that is given. That of integers or bools is int64."""
    x = input_in_dtype("sum", input, dtype)
    summed, keepdim = axes("sum", dim, x.ndim), flag("sum", "keepdim", keepdim)
    return input_in_dtype("sum", sum_axes(x if x.dtype.kind == "f" else cast(x, int64), summed, keepdim), dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum divided by the count. It never lies outside the range of the elements."""
    x = as_floats("mean", "input", input_in_dtype("mean", input, dtype))
    return moments.mean(x, axes("mean", dim, x.ndim), flag("mean", "keepdim", keepdim))


def _spread(
    call: str,
    measure: Callable[[Tensor, Shape, float], Tensor],
    input: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: Any,
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{call}: both unbiased and correction are given. Pass one.")
    lost = 1 if unbiased is None else flag(call, "unbiased", unbiased)
    x = as_floats(call, "input", input)
    summed = axes(call, dim, x.ndim)
    freedom = moments.count_of(x, summed) - (lost if correction is None else real(call, "correction", correction))
    return without_axes(call, measure(x, summed, max(freedom, 0)), summed, keepdim)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The squares about the mean, summed and divided by the count less `correction`, which is 1 by default."""
    return _spread("var", moments.variance, input, dim, unbiased, keepdim, correction)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _spread("std", moments.deviation, input, dim, unbiased, keepdim, correction)


def norm(input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The vector `p`-norm. "fro" is 2. Its gradient at a zero vector is 0."""
    x = as_floats("norm", "input", input)
    order = 2 if p is None or (isinstance(p, str) and p == "fro") else real("norm", "p", p)
    summed = axes("norm", dim, x.ndim)
    if isinf(order):
        result = (amax if order == inf else amin)(x.abs(), summed, True)
    elif order == 2:
        result = moments.euclidean_norm(x, summed)[0]
    elif order in (0, 1):
        result = sum_axes(x.abs() if order else cast(x != 0, x.dtype), summed, True)
    elif order < 1:
        # Below 1 the power is infinitely steep at 0. `where` drops that slope; the sign of 0 would make it NaN.
        result = _root_of_powers(ops.where(x == 0, 0, x.abs()), order, summed)
    else:
        sizes, rescale = moments.sizes_for_powers(x, summed, order)
        result = ops.div(_root_of_powers(sizes, order, summed), rescale)
    return without_axes("norm", result, summed, keepdim)


def _root_of_powers(sizes: Tensor, order: float, summed: Shape) -> Tensor:
    total = sum_axes(sizes**order, summed, True)
    return ops.where(total == 0, 0, ops.where(total == 0, 1, total) ** ops.div(1, ops.constant(order, sizes)))


def vector_norm(input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`norm`, in `dtype` if that is given. With `ord=0`, the count stays in the graph, with a gradient of 0."""
    call = "vector_norm"
    x = as_floats(call, "input", input_in_dtype(call, input, dtype))
    order, summed, keepdim = real(call, "ord", ord), axes(call, dim, x.ndim), flag(call, "keepdim", keepdim)
    return where(x != 0, 1, x.sign().abs()).sum(summed, keepdim) if order == 0 else x.norm(order, summed, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    x = cast(as_tensor("any", "input", input), bool_)
    return sum(x, axes("any", dim, x.ndim), keepdim) != 0


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    x = as_tensor("all", "input", input)
    return sum(x == 0, axes("all", dim, x.ndim), keepdim) == 0


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without its overflow."""
    x = as_floats("logsumexp", "input", input)
    summed, keepdim = axes("logsumexp", dim, x.ndim), flag("logsumexp", "keepdim", keepdim)
    largest = x.detach().amax(summed, True) if x.numel() else x.detach().sum(summed, True)
    shift = where(largest.isfinite(), largest, 0)
    total = (x - shift).exp().sum(summed, keepdim)
    return total.log() + shift.reshape(total.shape)


def _softmax_with_graph(x: Tensor, along: int, logarithm: bool) -> Tensor | None:
    """The nodes that `_softmax` composes, from one pass."""
    array = x._array
    out = array.empty_like()
    parts = [array.empty_like(), array.empty_like((*array.shape[:along], 1, *array.shape[along + 1 :]))]
    if not array.storage.backend.softmax_with_parts(out, array, along, logarithm, parts):
        return None
    # No rule reads the shifted values or the logarithms, so other arrays of their shapes stand in.
    shifted: Tensor = ops.sub.record(out, (x, 0))
    powers: Tensor = ops.exp.record(parts[0], (shifted,))
    total = record_sum(parts[1], powers, parts[1].shape)
    if logarithm:
        return ops.sub.record(out, (shifted, ops.log.record(parts[1], (total,))))
    return ops.div.record(out, (powers, total))


def _softmax(call: str, input: Tensor, dim: int, dtype: Any, logarithm: bool) -> Tensor:
    x = as_floats(call, "input", input_in_dtype(call, input, dtype))
    along, array = axis(call, dim, x.ndim), x._array
    if array.shape and array.size and not (state.recording and x.requires_grad):
        out = array.empty_like()
        if array.storage.backend.softmax(out, array, along, logarithm):
            return x._of(out)
        del out
    elif array.shape and array.size and (result := _softmax_with_graph(x, along, logarithm)) is not None:
        return result
    shifted = x - amax(x.detach(), along, True) if array.size else x
    powers = shifted.exp()
    total = sum(powers, along, True)
    return shifted - total.log() if logarithm else powers / total


def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return _softmax("softmax", input, dim, dtype, False)


def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax("log_softmax", input, dim, dtype, True)
