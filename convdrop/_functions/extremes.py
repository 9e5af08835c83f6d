"""The largest and smallest elements. NaN counts as both, and of equal elements the first is chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from convdrop._array import Array
from convdrop._core.arguments import Dims, axes, axis, count, flag
from convdrop._core.layout import Shape, reduced_shape
from convdrop._functions.arithmetic import maximum, minimum
from convdrop._functions.operands import as_tensor, is_tensor
from convdrop._functions.shapes import without_axes
from convdrop._graph.mode import state
from convdrop._graph.record import record
from convdrop._ops import sorting
from convdrop._ops.arithmetic import where
from convdrop._ops.selection import along_axis, gather, gathered
from convdrop._ops.views import reshape

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

Finder = Callable[[Array, int], Array]


class Found(NamedTuple):
    """Some elements, and where they lie on an axis."""

    values: Tensor
    indices: Tensor


def _check_not_empty(call: str, x: Tensor, chosen: Shape) -> None:
    if any(x.shape[at] == 0 for at in chosen):
        raise ValueError(f"{call}: input {x.shape} has no elements along axes {chosen}. Pass one that has some.")


def _picked(x: Tensor, along: int, indices: Array) -> Found:
    return Found(gather(x, along_axis(x.shape, along, indices)), x._of(indices.copy()))


def _find(call: str, finder: Finder, input: Tensor, dim: int | None) -> tuple[Tensor, int, Array]:
    """Without `dim`, in the flattened input."""
    x = as_tensor(call, "input", input)
    along = 0 if dim is None else axis(call, dim, x.ndim)
    rows = reshape(x, (x.numel(),)) if dim is None or not x.shape else x
    _check_not_empty(call, rows, (along,))
    return rows, along, finder(rows._array, along)


def _shaped(call: str, result: Tensor, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    reduced = axes(call, dim, input.ndim)
    kept = reduced_shape(input.shape, reduced)
    return without_axes(call, reshape(result, kept), reduced, keepdim)


def _index(call: str, finder: Finder, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows, _, indices = _find(call, finder, input, dim)
    return _shaped(call, rows._of(indices), input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the largest element along `dim`, or in the flattened input."""
    return _index("argmax", sorting.argmax, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the smallest element along `dim`, or in the flattened input."""
    return _index("argmin", sorting.argmin, input, dim, keepdim)


def _best(finder: Finder, array: Array, reduced: Shape) -> Array:
    if not reduced:
        return array.copy()
    backend = array.storage.backend
    out = Array.empty(backend, array.dtype, reduced_shape(array.shape, reduced))
    if out.size and backend.extreme(finder is sorting.argmax, out, array):
        return out
    for along in reversed(reduced):
        array = gathered(array, along_axis(array.shape, along, finder(array, along)))
    return array


def _value(call: str, finder: Finder, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    x = as_tensor(call, "input", input)
    reduced, array = axes(call, dim, x.ndim), x._array
    _check_not_empty(call, x, reduced)
    best = x._of(_best(finder, array, reduced))
    if not (state.recording and x.requires_grad):
        return without_axes(call, best, reduced, keepdim)
    ties = (x == best) | (x != x)
    shares = ties.sum(reduced, True, dtype=x.dtype)
    result = record(call, best._array, ("input", x, lambda c: where(ties, c / shares, 0)))
    return without_axes(call, result, reduced, keepdim)


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest value over some axes. Equal elements share the gradient."""
    return _value("amax", sorting.argmax, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest value over some axes. Equal elements share the gradient."""
    return _value("amin", sorting.argmin, input, dim, keepdim)


def _extreme(call: str, finder: Finder, input: Tensor, dim: Any, keepdim: bool) -> Any:
    if dim is None:
        return _value(call, finder, input, None, keepdim)
    if is_tensor(dim):
        return (maximum if finder is sorting.argmax else minimum)(input, dim)
    return Found(*[_shaped(call, each, input, dim, keepdim) for each in _picked(*_find(call, finder, input, dim))])


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """`max(x)` is `amax(x)`, `max(x, other)` is `maximum`, and `max(x, dim)` gives `(values, indices)`."""
    return _extreme("max", sorting.argmax, input, dim, keepdim)


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """`min(x)` is `amin(x)`, `min(x, other)` is `minimum`, and `min(x, dim)` gives `(values, indices)`."""
    return _extreme("min", sorting.argmin, input, dim, keepdim)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Found:
    """The `k` largest or smallest along `dim`, as `(values, indices)`. They are always sorted, with NaN as largest."""
    x = as_tensor("topk", "input", input)
    along, k, rows = axis("topk", dim, x.ndim), count("topk", "k", k), x if x.shape else reshape(x, (1,))
    flag("topk", "sorted", sorted)
    if k > rows.shape[along]:
        raise ValueError(f"topk: k={k} is more than the size of axis {along} of {x.shape}. Pass a smaller k.")
    indices = sorting.argsort(rows._array, along, flag("topk", "largest", largest)).narrowed(along, range(k))
    found = _picked(rows, along, indices)
    return found if x.shape or not k else Found(*[reshape(each, ()) for each in found])
