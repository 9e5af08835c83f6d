"""Running sums and products, and the product of a row. They are computed in float64, and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from convdrop._array import Array
from convdrop._core.arguments import axis, flag
from convdrop._core.dtypes import float64, int64
from convdrop._functions import arithmetic, shapes, transcendental
from convdrop._functions.operands import as_tensor, input_in_dtype
from convdrop._graph.record import record

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

Combine = Callable[["Tensor", "Tensor"], "Tensor"]


def _scan(x: Tensor, combine: Combine) -> Tensor:
    """Brent and Kung's, along the first axis. A result's order depends on its index alone, and not on what follows."""
    if len(x) < 2:
        return x.clone()
    odd = _scan(combine(x[:-1:2], x[1::2]), combine)
    even = shapes.cat([x[:1], combine(odd[: (len(x) - 1) // 2], x[2::2])])
    pairs = shapes.stack([even[: len(odd)], odd], 1).flatten(0, 1)
    return shapes.cat([pairs, even[-1:]]) if len(x) % 2 else pairs


def _along(call: str, x: Tensor, dim: int, combine: Combine) -> Tensor:
    along = axis(call, dim, x.ndim)
    if not x.shape:
        return x.clone()
    wide = x.to(float64) if x.is_floating_point() else x.long()
    return _scan(wide.transpose(0, along), combine).transpose(0, along).to(x.dtype)


def _sums_in_place(array: Array, along: int) -> Array:
    """The order of `_scan`: a pass up the tree, and one down."""
    length = array.shape[along]
    gaps = [1 << level for level in range(length.bit_length() - 1)]
    for first, gap in [*[(2 * gap - 1, gap) for gap in gaps], *[(3 * gap - 1, gap) for gap in reversed(gaps)]]:
        later = array.narrowed(along, range(first, length, 2 * gap))
        later.assign("add", array.narrowed(along, range(first - gap, length - gap, 2 * gap)), later)
    return array


def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    x = input_in_dtype("cumsum", input, dtype)
    along, sums = axis("cumsum", dim, x.ndim), x._array.copy(float64 if x.is_floating_point() else int64)
    sums = _sums_in_place(sums, along) if x.shape else sums
    result = sums if sums.dtype is x.dtype else sums.copy(x.dtype)
    return record("cumsum", result, ("input", x, lambda c: cumsum(c.flip(dim), dim).flip(dim)))


def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _along("cumprod", input_in_dtype("cumprod", input, dtype), dim, arithmetic.mul)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _along("logcumsumexp", as_tensor("logcumsumexp", "input", input), dim, transcendental.logaddexp)


def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """In the order of `merge`."""
    x, keepdim = input_in_dtype("prod", input, dtype), flag("prod", "keepdim", keepdim)
    along = 0 if dim is None else axis("prod", dim, x.ndim)
    rows = (x.flatten() if dim is None or not x.shape else x).transpose(0, along).to(float64)
    rows = rows if len(rows) else rows.sum(0, True) + 1
    while len(rows) > 1:
        pairs = rows[:-1:2] * rows[1::2]
        rows = shapes.cat([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    result = rows.transpose(0, along).to(x.dtype).clone()
    return result if keepdim and x.shape else result.squeeze(along)
