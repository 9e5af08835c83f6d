"""Arithmetic on views of one slot: which elements they share, and where they would lie in another layout."""

from convdrop._core import layout
from convdrop._program.graph import Slot, View


def covers(view: View) -> bool:
    """Whether it shows each element of its slot once, with positive strides."""
    return (
        not view.offset
        and 0 < view.size * view.dtype.itemsize == view.slot.size
        and not layout.may_overlap(view.shape, view.strides)
    )


def steps(view: View) -> list[tuple[int, int]]:
    """The size and stride of each axis that has more than one element."""
    return [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]


def same_elements(a: View, b: View) -> bool:
    """Whether each index leads to the same element in both."""
    return (a.slot, a.offset, a.shape, a.dtype) == (b.slot, b.offset, b.shape, b.dtype) and steps(a) == steps(b)


def broadcast(view: View, shape: layout.Shape) -> View:
    return view._replace(shape=shape, strides=layout.broadcast_strides(view.shape, view.strides, shape))


def innermost(view: View) -> int | None:
    """The axis along which elements are neighbours."""
    return next((axis for axis, stride in enumerate(view.strides) if stride == 1 and view.shape[axis] > 1), None)


def dense_like(view: View) -> View:
    """On a new slot."""
    strides = layout.strides_like(view.shape, view.shape, view.strides)
    return View(Slot(view.size * view.dtype.itemsize), 0, view.shape, strides, view.dtype)


def are_disjoint(a: View, b: View) -> bool:
    """True only if they share no byte. Two boxes of one array are told apart by their bytes modulo some stride."""
    (low, high), (other_low, other_high) = a.byte_range(), b.byte_range()
    if a.slot is not b.slot or high <= other_low or other_high <= low:
        return True
    for period in {abs(stride) * view.dtype.itemsize for view in (a, b) for _, stride in steps(view) if stride}:
        (start, length), (other_start, other_length) = _within(a, period), _within(b, period)
        if length <= (other_start - start) % period <= period - other_length:
            return True
    return False


def _within(view: View, period: int) -> tuple[int, int]:
    """The first byte and the length of the range that the view spans, modulo `period`."""
    size = view.dtype.itemsize
    reaches = [(count - 1) * stride * size for count, stride in steps(view) if stride * size % period]
    return view.offset + sum([each for each in reaches if each < 0]), sum(map(abs, reaches)) + size


class Relocation:
    """Takes each element of `source`, which `covers` its slot, to the element of `target` with the same index."""

    def __init__(self, source: View, target: View) -> None:
        self._source, self._target = source, target
        # (size, stride in the source, stride in the target), innermost first, merged where both allow it
        self._axes: list[tuple[int, int, int]] = []
        for stride, size, onto in sorted(zip(source.strides, source.shape, target.strides, strict=True)):
            if self._axes and onto == self._axes[-1][0] * self._axes[-1][2]:
                self._axes[-1] = (self._axes[-1][0] * size, *self._axes[-1][1:])
            elif size > 1:
                self._axes.append((size, stride, onto))

    def _index(self, offset: int) -> list[int]:
        return [offset // stride % size for size, stride, _ in self._axes]

    def _moved(self, index: list[int]) -> int:
        return sum([at * onto for at, (_, _, onto) in zip(index, self._axes, strict=True)])

    def __call__(self, view: View) -> View | None:
        """A view of the source's slot as one of the target's, or None if no strides show those elements."""
        itemsize = self._source.dtype.itemsize
        if view.dtype.itemsize != itemsize or view.offset % itemsize or not view.size:
            return None
        first = self._index(view.offset // itemsize)
        lowest, highest, strides = list(first), list(first), []
        for size, stride in zip(view.shape, view.strides, strict=True):
            if size == 1:
                strides.append(stride)
                continue
            step, sign, end = self._index(abs(stride)), 1 if stride > 0 else -1, highest if stride > 0 else lowest
            for axis, each in enumerate(step):
                end[axis] += sign * each * (size - 1)
            strides.append(sign * self._moved(step))
        # An index that leaves its axis carries into the next, which does not follow it in the target.
        if any(low < 0 or high >= size for low, high, (size, _, _) in zip(lowest, highest, self._axes, strict=True)):
            return None
        offset = self._target.offset + self._moved(first) * self._target.dtype.itemsize
        return View(
            self._target.slot,
            offset,
            view.shape,
            tuple(strides),
            self._target.dtype if view.dtype is self._source.dtype else view.dtype,
        )
