"""Reads and writes through indices. What reaches one element is added in the row-major order of the indices."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from convdrop._array import Array
from convdrop._core.arguments import axis, choice
from convdrop._core.dtypes import int64
from convdrop._functions import indexing
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import is_tensor, uploaded
from convdrop._graph.record import record
from convdrop._ops import selection
from convdrop._ops.arithmetic import constant
from convdrop._ops.selection import Selection
from convdrop._ops.views import sum_to

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def _with_added(x: Tensor, chosen: Selection, values: Tensor) -> Tensor:
    out, shape = selection.scatter_into(x._array.copy(), chosen, values._array, add=True), values.shape
    return record(
        "scatter_add",
        out,
        ("input", x, lambda c: c),
        ("src", values, lambda c: sum_to(selection.gather(c, chosen), shape)),
    )


def _with_placed(x: Tensor, chosen: Selection, values: Tensor) -> Tensor:
    """The last of the values for one place stays. As in PyTorch, each of them gets that place's gradient."""
    out, shape = selection.scatter_into(x._array.copy(), chosen, values._array, add=False), values.shape
    return record(
        "scatter",
        out,
        ("input", x, lambda c: _with_placed(c, chosen, constant(0, c))),
        ("src", values, lambda c: sum_to(selection.gather(c, chosen), shape)),
    )


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.shape else x.reshape(1)


def _checked_indices(call: str, index: Tensor, size: int) -> Array:
    indexing.check_index_dtype(call, index)
    return selection.checked_indices(call, "index", index._array, size, from_end=False)


def _check_dtypes(call: str, x: Tensor, values: Tensor) -> None:
    if values.dtype is not x.dtype:
        raise TypeError(f"{call}: input has dtype {x.dtype}, and the values {values.dtype}. Convert one of them.")


def _slices(call: str, x: Tensor, dim: int, index: Tensor) -> Selection:
    """Whole slices of `x`, which has an axis."""
    along = axis(call, dim, x.ndim)
    if index.ndim > 1:
        raise ValueError(f"{call}: index has shape {index.shape}. Pass a vector.")
    indices = _checked_indices(call, index, x.shape[along]).reshaped((index.numel(), *[1] * (x.ndim - along - 1)))
    shape = (*x.shape[:along], index.numel(), *x.shape[along + 1 :])
    return Selection(x.shape, shape, tuple([indices if at == along else at for at in range(x.ndim)]))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    result = selection.gather(_at_least_1d(input), _slices("index_select", _at_least_1d(input), dim, index))
    return result if input.shape else result.reshape(())


def take(input: Tensor, index: Tensor) -> Tensor:
    indexing.check_index_dtype("take", index)
    return input.flatten()[index.flatten()].reshape(index.shape)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False) -> Tensor:
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight has shape {weight.shape}. Pass one with a row for each index.")
    flat = indices.flatten()
    rows = index_select(weight, 0, flat)
    if padding_idx >= 0:
        rows = where((flat == padding_idx).unsqueeze(1), rows.detach(), rows)
    if scale_grad_by_freq:
        counts = index_add(weight.new_zeros(len(weight)), 0, flat, weight.new_ones(len(flat)))[flat].unsqueeze(1)
        rows = record("embedding", rows._array.copy(), ("weight", rows, lambda c, counts: c / counts, counts))
    return rows.reshape(*indices.shape, weight.shape[1])


def _slices_for(call: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Selection:
    chosen = _slices(call, _at_least_1d(x), dim, index)
    _check_dtypes(call, x, source)
    if _at_least_1d(source).shape != chosen.shape:
        raise ValueError(f"{call}: source has shape {source.shape}, but {index.numel()} slices need {chosen.shape}.")
    return chosen


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    chosen = _slices_for("index_add", input, dim, index, source)
    return _with_added(_at_least_1d(input), chosen, _at_least_1d(source if alpha == 1 else source * alpha)).reshape(
        input.shape
    )


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    chosen = _slices_for("index_copy", input, dim, index, source)
    return _with_placed(_at_least_1d(input), chosen, _at_least_1d(source)).reshape(input.shape)


def index_put(input: Tensor, values: Tensor, accumulate: bool, *indices: Tensor | None) -> Tensor:
    """None stands for a whole axis."""
    _check_dtypes("index_put", input, values)
    key = tuple([slice(None) if each is None else each for each in indices])
    view, chosen = indexing.resolved(input, key)
    if chosen is None or view.shape != input.shape:
        # An index without axes has made a view, and the result must be the whole. So it goes by flat positions.
        places = uploaded(range(input.numel()), input, int64).reshape(input.shape)[key]
        flat = index_put(input.flatten(), values.expand(places.shape).flatten(), accumulate, places.flatten())
        return flat.reshape(input.shape)
    while values.ndim > len(chosen.shape) and values.shape[0] == 1:
        values = values[0]
    return (_with_added if accumulate else _with_placed)(input, chosen, values.expand(chosen.shape))


def _elements(call: str, x: Tensor, dim: int, index: Tensor, src: Tensor | float) -> tuple[Selection, Tensor]:
    """The single elements that a scatter writes, and the part of `src` that goes there."""
    rows, places, along = _at_least_1d(x), _at_least_1d(index), axis(call, dim, x.ndim)
    values = _at_least_1d(src) if is_tensor(src) else constant(src, x).expand(places.shape)  # type: ignore[arg-type]
    _check_dtypes(call, x, values)
    if not index.numel():
        places, values = places.reshape([0] * rows.ndim), values.flatten()[:0].reshape([0] * rows.ndim)
    limits = [size if at == along else min(size, rows.shape[at]) for at, size in enumerate(values.shape[: rows.ndim])]
    if not (places.ndim == values.ndim == rows.ndim and all(map(int.__le__, places.shape, limits))):
        raise ValueError(
            f"{call}: index {index.shape} must have the axes of input {x.shape} and src {values.shape}, and be no "
            f"larger than either, except than input on axis {along}."
        )
    chosen = selection.along_axis(rows.shape, along, _checked_indices(call, places, rows.shape[along]))
    return chosen, values[tuple(map(slice, places.shape))]


def scatter(input: Tensor, dim: int, index: Tensor, src: Tensor | float, *, reduce: str | None = None) -> Tensor:
    """`reduce` is None or "add"."""
    if reduce is not None:
        choice("scatter", "reduce", reduce, ["add"])
    chosen, values = _elements("scatter", input, dim, index, src)
    return (_with_added if reduce else _with_placed)(_at_least_1d(input), chosen, values).reshape(input.shape)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(input, dim, index, src, reduce="add")


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)  # PyTorch takes both spellings.
    choice("scatter_reduce", "reduce", reduce, ["sum", "mean", "amax", "amin"])
    x, (chosen, values) = _at_least_1d(input), _elements("scatter_reduce", input, dim, index, src)
    if reduce in ("amax", "amin"):
        sign = 1 if reduce == "amax" else -1
        start = x * sign if include_self else _with_placed(x * sign, chosen, constant(-inf, x))
        return (_largest(start, chosen, values * sign, axis("scatter_reduce", dim, x.ndim)) * sign).reshape(input.shape)
    sums = _with_added(x if include_self else _with_placed(x, chosen, constant(0, x)), chosen, values)
    if reduce == "mean":
        sums = sums / _with_added(x.new_full(x.shape, float(include_self)), chosen, constant(1, x)).clamp(min=1)
    return sums.reshape(input.shape)


def _largest(x: Tensor, chosen: Selection, values: Tensor, along: int) -> Tensor:
    """The values are placed in ascending order, so the largest stays. Equal ones share the gradient."""
    ascending, order = (each.flip(along) for each in values.detach().topk(values.shape[along], along))
    places = x._of(chosen.places[along]).gather(along, order)  # type: ignore[arg-type]
    best = _with_placed(x.detach(), selection.along_axis(x.shape, along, places._array), ascending).maximum(x.detach())
    own, others = x == best, values == selection.gather(best, chosen)
    shares = _with_added(own.to(x.dtype), chosen, others.to(x.dtype))
    return record(
        "scatter_reduce",
        best._array,
        ("input", x, lambda c: where(own, c / shares, 0)),
        ("src", values, lambda c: where(others, selection.gather(c / shares, chosen), 0)),
    )


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = (mask | (input != input)).shape
    flags = mask.expand(shape).flatten()
    if (count := int(flags.sum())) > source.numel():
        raise ValueError(f"masked_scatter: the mask takes {count} elements, but source has {source.numel()}.")
    return index_put(input.expand(shape).flatten(), source.flatten()[:count], False, flags).reshape(shape)
