"""Reading and replacing a strided part of a tensor. The two are each other's derivatives."""

from typing import Any, NamedTuple

from convdrop import _host, _layout
from convdrop._arguments import check_rank, integer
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
        return room.view(self.whole_shape, self.whole_strides, -low).assign("copy", whole)


def zeros(like: V, shape: Shape) -> V:
    return like._of(_host.scalar(0, like._array).broadcast_to(shape))


def take(whole: V, region: Region) -> V:
    array = whole._array if whole._array.strides == region.whole_strides else region.laid_out(whole._array)
    return record("take", region.within(array), ("input", whole, lambda c: scatter(c, region)))


def put(whole: V, part: V, region: Region) -> V:
    array = region.laid_out(whole._array)
    region.within(array).assign("copy", part._array)
    return record("put", array, *put_rules(whole, part, region))


def put_rules(whole: V, part: V, region: Region) -> tuple[Rule[V], Rule[V]]:
    return (
        ("input", whole, lambda c: put(c, zeros(c, region.shape), region)),
        ("value", part, lambda c: take(c, region)),
    )


def scatter(part: V, region: Region) -> V:
    return put(zeros(part, region.whole_shape), part, region)


def index(x: V, key: object) -> V:
    """Indexing by integers, slices, None and `...`, which always gives a view."""
    shape = x._array.shape
    items = _spelled_out(key, shape)
    region = _select(shape, _layout.dense_strides(shape), items)
    return view("index", x, _select(shape, x._array.strides, items).within(x._array), lambda c: scatter(c, region))


def _spelled_out(key: object, shape: Shape) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(ellipses)
    if used > len(shape) or len(ellipses) > 1:
        raise IndexError(f"index: {key!r} does not fit shape {shape}. Use at most {len(shape)} indices and one `...`.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - used)
    return items


def _select(shape: Shape, strides: Strides, items: list[Any]) -> Region:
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
            position = integer("index", "an index that is not a slice, None or `...`", item)
            if not -shape[axis] <= position < shape[axis]:
                raise IndexError(f"index: {position} is out of range for axis {axis} of shape {shape}.")
            offset += strides[axis] * (position % shape[axis])
        axis += 1
    check_rank("index", len(sizes))
    return Region(shape, strides, tuple(sizes), tuple(steps), offset)
