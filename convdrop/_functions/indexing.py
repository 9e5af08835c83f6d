"""Indexing, with NumPy's and PyTorch's rules."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from convdrop import _host
from convdrop._array import Array, elementwise
from convdrop._core import layout
from convdrop._core.arguments import axis, check_rank, integer
from convdrop._core.dtypes import bool_, int64
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_operand, as_tensor, is_tensor
from convdrop._graph.variable import Variable
from convdrop._ops import inplace, regions, selection, sorting
from convdrop._ops.arithmetic import constant, where
from convdrop._ops.checks import check_same_device
from convdrop._ops.selection import Selection
from convdrop._ops.views import cast, reshape

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

CALL = "index"


def _item(x: Tensor, item: Any) -> Any:
    """A slice, None, `...`, an int, or an array of indices or flags on `x`'s device."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, Variable):
        array = item._array
        if array.dtype not in (int64, bool_):
            raise TypeError(f"{CALL}: a tensor of indices has dtype {array.dtype}. Convert it with .long() or .bool().")
    elif isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        values = np.asarray(item)
        if values.size and values.dtype.kind not in "iub":
            raise TypeError(f"{CALL}: the indices have dtype {values.dtype}. Pass integers or bools.")
        array = _host.upload(CALL, values, bool_ if values.dtype.kind == "b" else int64, x._array.storage.backend)
    else:
        return integer(CALL, "an index that is not a slice, array, None or `...`", item)
    if not array.shape and array.dtype is not bool_:
        return integer(CALL, "an index without axes", _host.to_python(array))
    return _host.moved(array, x._array.storage.backend)


def _is_mask(item: object) -> bool:
    return isinstance(item, Array) and item.dtype is bool_


def _items(x: Tensor, key: object) -> list[Any]:
    """With `...` spelled out."""
    items = [_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    used = sum(len(item.shape) if _is_mask(item) else item is not None for item in items) - len(ellipses)
    if used > x.ndim or len(ellipses) > 1:
        raise IndexError(f"{CALL}: the key does not fit shape {x.shape}. Use at most {x.ndim} indices and one `...`.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (x.ndim - used)
    return items


def _check_mask(mask: Array, shape: Shape) -> None:
    if mask.shape != shape:
        raise IndexError(f"{CALL}: a mask of shape {mask.shape} stands for axes of sizes {shape}. They must be equal.")


def _true_places(mask: Array) -> list[Array]:
    flat = mask.reshaped((mask.size,))
    positions = sorting.argsort(flat, 0, descending=True).narrowed(0, range(selection.count_true(flat)))
    steps = zip(layout.dense_strides(mask.shape), mask.shape, strict=True)
    return [elementwise("remainder", elementwise("floor_divide", positions, step), size) for step, size in steps]


def _resolve(x: Tensor, items: list[Any]) -> tuple[Tensor, Selection | None]:
    """The view that the slices and integers give, and what the arrays select from that."""
    basic: list[Any] = []
    arrays: dict[int, Array] = {}  # by axis of the view
    for item in items:
        if not isinstance(item, Array):
            basic.append(item)
            continue
        source, first = sum(each is not None for each in basic), sum(type(each) is not int for each in basic)
        if not item.shape:
            # A mask without axes adds one, and selects its only index or nothing.
            arrays[first] = _host.scalar(0, int64, item.storage.backend).broadcast_to((selection.count_true(item),))
            basic.append(None)
            continue
        if item.dtype is bool_:
            _check_mask(item, x.shape[source : source + len(item.shape)])
            found = _true_places(item)
        else:
            found = [selection.checked_indices(CALL, "an index array", item, x.shape[source], from_end=True)]
        arrays.update(enumerate(found, first))
        basic += [slice(None)] * len(found)
    view = regions.index(x, basic)
    if not arrays:
        return view, None
    block = reduce(lambda a, b: layout.broadcast_shapes(CALL, a, b), [array.shape for array in arrays.values()])
    # The arrays' axes take the arrays' place if those are neighbours, or else come first.
    start = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    others = [at for at in range(view.ndim) if at not in arrays]
    sizes = [view.shape[at] for at in others]
    shape, after = (*sizes[:start], *block, *sizes[start:]), (1,) * (len(others) - start)
    check_rank(CALL, len(shape))
    places: dict[int, int | Array] = {at: index + len(block) * (index >= start) for index, at in enumerate(others)}
    places.update({at: array.reshaped(array.shape + after) for at, array in arrays.items()})
    return view, Selection(view.shape, shape, tuple(places[at] for at in range(view.ndim)))


def resolved(x: Tensor, key: Any) -> tuple[Tensor, Selection | None]:
    """`_resolve` of a key as the user wrote it."""
    return _resolve(x, _items(x, key))


def get(x: Tensor, key: Any) -> Tensor:
    view, chosen = resolved(x, key)
    return view if chosen is None else selection.gather(view, chosen)


def assign(x: Tensor, key: Any, value: Tensor | float) -> None:
    call, items = "index assignment", _items(x, key)
    source = as_operand(call, value)
    source = source if is_tensor(source) else inplace.as_element(call, source, x)
    check_same_device(call, "the tensor", x, "the value", source)
    only_a_mask = items and _is_mask(items[0]) and all(item is None for item in items[1:])
    if only_a_mask and items[0].shape == x.shape and not source.shape:
        inplace.copy_into(call, x, where(x._of(items[0].copy()), cast(source, x.dtype), x))
        return
    view, chosen = _resolve(x, items)
    shape = view.shape if chosen is None else chosen.shape
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = reshape(source, source.shape[1:])
    if chosen is None:
        inplace.copy_into(call, view, source)
        return
    if layout.broadcast_shapes(call, shape, source.shape) != shape:
        raise ValueError(f"{call}: the value's shape {source.shape} must broadcast to that of the selection, {shape}.")
    source = cast(source, x.dtype)
    if inplace.check_writable(call, view, constant(0, x).requires_grad_() if source.requires_grad else None):
        inplace.copy_into(call, view, selection.overwrite(view, chosen, source))
    else:
        values = source._array.copy() if source._array.overlaps(view._array) else source._array
        selection.scatter_into(view._array.overwritten(), chosen, values, add=False)


def check_index_dtype(call: str, index: Tensor) -> None:
    if index._array.dtype is not int64:
        raise TypeError(f"{call}: index has dtype {index.dtype}. Convert it with .long().")


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The elements at `index` along `dim`. `index` has as many axes as `input`, and gives the result its shape."""
    x, index = as_tensor("gather", "input", input), as_tensor("gather", "index", index)
    check_same_device("gather", "input", x, "index", index)
    along = axis("gather", dim, x.ndim)
    check_index_dtype("gather", index)
    # As in PyTorch, a 0-D operand counts as 1-D, and an index without elements may have any shape.
    rows, places = x if x.shape else reshape(x, (1,)), index._array if index.shape else index._array.reshaped((1,))
    if not places.size:
        return reshape(regions.narrow(rows, along, slice(0)), index.shape).clone()
    if len(places.shape) != rows.ndim or any(
        places.shape[at] > rows.shape[at] for at in range(rows.ndim) if at != along
    ):
        raise ValueError(
            f"gather: index {index.shape} must have the axes of input {x.shape}, and be no larger except on {along}."
        )
    indices = selection.checked_indices("gather", "index", places, rows.shape[along], from_end=False)
    result = selection.gather(rows, selection.along_axis(rows.shape, along, indices))
    return result if index.shape else reshape(result, ())
