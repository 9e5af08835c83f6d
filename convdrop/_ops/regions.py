"""Reading, replacing and joining strided parts of a tensor. They are each other's derivatives."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from convdrop import _host, _layout
from convdrop._arguments import check_rank
from convdrop._array import Array
from convdrop._graph.record import Rule, record
from convdrop._graph.variable import V
from convdrop._layout import Shape, Strides
from convdrop._ops.views import view


class Region(NamedTuple):
    """Some elements of a whole, as a view of that whole when it is laid out with `whole_strides`."""

    whole_shape: Shape
    whole_strides: Strides
    shape: Shape
    strides: Strides
    offset: int

    def within(self, whole: Array) -> Array:
        return whole.view(self.shape, self.strides, self.offset)

    def laid_out(self, whole: Array) -> Array:
        """A copy of `whole` with `whole_strides`."""
        low, high = _layout.extent(self.whole_shape, self.whole_strides)
        room = Array.empty(whole.storage.backend, whole.dtype, (high - low,))
        return room.view(self.whole_shape, self.whole_strides, -low).fill(whole)


def zeros(like: V, shape: Shape) -> V:
    return like._of(_host.scalar(0, like._array.dtype, like._array.storage.backend).broadcast_to(shape))


def take(whole: V, region: Region) -> V:
    array = whole._array if whole._array.strides == region.whole_strides else region.laid_out(whole._array)
    return record("take", region.within(array), ("input", whole, lambda c: scatter(c, region)))


def put(whole: V, part: V, region: Region) -> V:
    array = region.laid_out(whole._array)
    region.within(array).fill(part._array)
    return record("put", array, *put_rules(whole, part, region))


def put_rules(whole: V, part: V, region: Region) -> tuple[Rule[V], Rule[V]]:
    return (
        ("input", whole, lambda c: put(c, zeros(c, region.shape), region)),
        ("value", part, lambda c: take(c, region)),
    )


def scatter(part: V, region: Region) -> V:
    return put(zeros(part, region.whole_shape), part, region)


def index(x: V, items: Sequence[Any]) -> V:
    """A view, from an integer or slice for each axis, and None for each new one."""
    shape = x._array.shape
    region = _select(shape, _layout.dense_strides(shape), items)
    return view("index", x, _select(shape, x._array.strides, items).within(x._array), lambda c: scatter(c, region))


def narrow(x: V, axis: int, part: slice) -> V:
    return index(x, [part if at == axis else slice(None) for at in range(len(x._array.shape))])


def concatenate(parts: Sequence[V], axis: int, model: int = 0) -> V:
    """The result's axes lie in the order of those of `parts[model]`."""
    edges = list(accumulate((part._array.shape[axis] for part in parts), initial=0))
    like = parts[model]._array
    out = like.empty_like((*like.shape[:axis], edges[-1], *like.shape[axis + 1 :]))
    rules: list[Rule[V]] = []
    for at, (part, (first, end)) in enumerate(zip(parts, pairwise(edges), strict=True)):
        out.narrowed(axis, range(first, end)).fill(part._array)
        rules.append((f"tensor {at}", part, narrow, axis, slice(first, end)))
    return record("cat", out, *rules)


def surround(x: V, widths: Sequence[tuple[int, int]], value: float) -> V:
    """Pads each axis with a constant, before and after."""
    array = x._array
    inside = [slice(before, before + size) for size, (before, _) in zip(array.shape, widths, strict=True)]
    out = array.empty_like(tuple([part.stop + after for part, (_, after) in zip(inside, widths, strict=True)]))
    _select(out.shape, out.strides, inside).within(out.fill(value)).fill(array)
    return record("pad", out, ("input", x, index, inside))


def _select(shape: Shape, strides: Strides, items: Sequence[Any]) -> Region:
    sizes, steps, offset, axis = [], [], 0, 0
    for item in items:
        if item is None:
            sizes.append(1)
            steps.append(shape[axis] * strides[axis] if axis < len(shape) else 1)
            continue
        if isinstance(item, slice):
            chosen = range(*item.indices(shape[axis]))
            sizes.append(len(chosen))
            steps.append(strides[axis] * (chosen.step if len(chosen) > 1 else 1))
            offset += strides[axis] * chosen.start if chosen else 0
        else:
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"index: {item} is out of range for axis {axis} of shape {shape}.")
            offset += strides[axis] * (item % shape[axis])
        axis += 1
    check_rank("index", len(sizes))
    return Region(shape, strides, tuple(sizes), tuple(steps), offset)
