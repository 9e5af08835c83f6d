"""Reductions, scans and orderings."""

from collections.abc import Callable, Sequence
from math import prod

from convdrop._core.dtypes import float64
from convdrop._functions import extremes, reductions, scans
from convdrop._functions.shapes import cat, without_axes
from convdrop._ops.regions import narrow
from convdrop._tensor import Tensor
from convdrop.onnx._operators.checks import axes_of, axis_of, require
from convdrop.onnx._operators.elementwise import div
from convdrop.onnx._operators.table import operator
from convdrop.onnx._types import range_of

# Over at least one axis, which it keeps. It is also given the ONNX type.
Reduction = Callable[[Tensor, list[int], int], Tensor]


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(float64)


def _kept(x: Tensor, axes: list[int]) -> list[int]:
    return [1 if at in axes else size for at, size in enumerate(x.shape)]


def _extreme(x: Tensor, axes: list[int], elem_type: int, largest: bool) -> Tensor:
    if x.numel():
        return (extremes.amax if largest else extremes.amin)(x, axes, True)
    least, greatest = range_of(elem_type)
    return x.new_full(_kept(x, axes), least if largest else greatest)


def _mean(x: Tensor, axes: list[int], elem_type: int) -> Tensor:
    return x.mean(axes, True) if x.is_floating_point() else div(x.sum(axes, True), prod(x.shape[at] for at in axes))


def _product(x: Tensor, axes: list[int], elem_type: int) -> Tensor:
    for at in axes:
        # `prod` goes by way of float64, which lacks bits for the largest integers.
        is_whole = x.shape[at] and not x.is_floating_point()
        x = narrow(scans.cumprod(x, at), at, slice(-1, None)) if is_whole else scans.prod(x, at, True)
    return x


def _log_sum_exp(x: Tensor, axes: list[int], elem_type: int) -> Tensor:
    return reductions.logsumexp(_floats(x), axes, True) if x.numel() else _floats(x).sum(axes, True).log()


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes, elem_type: x.sum(axes, True),
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes, elem_type: _extreme(x, axes, elem_type, True),
    "ReduceMin": lambda x, axes, elem_type: _extreme(x, axes, elem_type, False),
    "ReduceL1": lambda x, axes, elem_type: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes, elem_type: _floats(x).norm(2, axes, True),
    "ReduceSumSquare": lambda x, axes, elem_type: (x * x).sum(axes, True),
    "ReduceLogSum": lambda x, axes, elem_type: _floats(x).sum(axes, True).log(),
    "ReduceLogSumExp": _log_sum_exp,
}


def _add_reduction(name: str, reduction: Reduction) -> None:
    @operator(name, lists=["axes"])
    def reduce(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int, input_type: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        named = axes_of(axes or range(0 if noop_with_empty_axes else x.ndim), x.ndim)
        if not named:
            return reduction(x.unsqueeze(0), [0], input_type).squeeze(0)
        return without_axes(name, reduction(x, named, input_type), tuple(named), bool(keepdims))


def _add_search(name: str, search: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def find(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        along = axis_of(axis, x.ndim)
        if select_last_index:
            return x.shape[along] - 1 - search(x.flip(along), along, bool(keepdims))
        return search(x, along, bool(keepdims))


def _add_scan(name: str, scan: Callable[[Tensor, int], Tensor], start: int) -> None:
    @operator(name, numbers=["axis"])
    def accumulate(x: Tensor, axis: int, *, reverse: int, exclusive: int) -> Tensor:
        along = axis_of(axis, x.ndim)
        totals = scan(x.flip(along) if reverse else x, along)
        if exclusive and x.shape[along]:
            totals = cat([x.new_full(_kept(x, [along]), start), narrow(totals, along, slice(-1))], along)
        return totals.flip(along) if reverse else totals


for _entry in _REDUCTIONS.items():
    _add_reduction(*_entry)
_add_search("ArgMax", extremes.argmax)
_add_search("ArgMin", extremes.argmin)
_add_scan("CumSum", scans.cumsum, 0)
_add_scan("CumProd", scans.cumprod, 1)
operator("LogCumSumExp")(lambda x, *, axis: scans.logcumsumexp(x, axis_of(axis, x.ndim)))


@operator("TopK", numbers=["k"], ignored=["sorted"], only_moves=True)
def top_k(x: Tensor, k: int, *, axis: int, largest: int = 1) -> Sequence[Tensor]:
    require(x.ndim, "the input must have an axis.")
    return extremes.topk(x, k, axis, bool(largest))
