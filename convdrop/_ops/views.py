"""Operations that only rearrange elements, and the sum, which is the adjoint of broadcasting."""

from collections.abc import Sequence
from math import prod

from convdrop import _host
from convdrop._array import Array, summed
from convdrop._backend.protocol import Backend
from convdrop._core import layout
from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape, Strides
from convdrop._graph.record import record, record_view
from convdrop._graph.variable import V


class ReshapeRule:
    __slots__ = ("source",)

    def __init__(self, source: Shape) -> None:
        self.source = source

    def __call__(self, cotangent: V, wanted: Sequence[bool]) -> list[V]:
        return [reshape(cotangent, self.source)]

    def source_strides(self, shape: Shape, strides: Strides) -> Strides | None:
        """Those of the gradient for a cotangent of this layout, if it is a view."""
        return layout.reshaped_strides(shape, strides, self.source)


class PermuteRule:
    __slots__ = ("order",)

    def __init__(self, order: Shape) -> None:
        self.order = order

    def __call__(self, cotangent: V, wanted: Sequence[bool]) -> list[V]:
        return [permute(cotangent, self._inverse())]

    def source_strides(self, shape: Shape, strides: Strides) -> Strides:
        """Those of the gradient for a cotangent of this layout."""
        return tuple([strides[axis] for axis in self._inverse()])

    def _inverse(self) -> Shape:
        return tuple(map(self.order.index, sorted(self.order)))


def clone(x: V) -> V:
    return record("clone", x._array.copy(), ("input", x, lambda c: c))


def contiguous(x: V, order: Shape | None = None) -> V:
    """Dense, with its axes in `order` from the outermost. The default is row-major."""
    array = x._array
    if layout.is_dense(array.shape, array.strides, order):
        return x
    out = Array.empty(array.storage.backend, array.dtype, array.shape, layout.dense_strides(array.shape, order))
    return record("contiguous", out.fill(array), ("input", x, lambda c: c))


def move(x: V, backend: Backend) -> V:
    source = x._array.storage.backend
    if backend is source:
        return x
    return record("to", _host.moved(x._array, backend), ("input", x, lambda c: move(c, source)))


def cast(x: V, dtype: DType) -> V:
    source = x._array.dtype
    return x if dtype is source else record("to", x._array.copy(dtype), ("input", x, lambda c: cast(c, source)))


def reshape(x: V, shape: Shape) -> V:
    """A view where the strides allow one."""
    source = x._array.shape
    strides = layout.reshaped_strides(source, x._array.strides, shape)
    if strides is None:
        return reshape(contiguous(x), shape)
    return record_view("reshape", x, x._array.view(shape, strides), ReshapeRule(source))


def permute(x: V, order: Shape) -> V:
    return record_view("permute", x, x._array.permuted(order), PermuteRule(order))


def expand(x: V, shape: Shape) -> V:
    source = x._array.shape
    return record_view("expand", x, x._array.broadcast_to(shape), lambda c, _: [sum_to(c, source)])


def sum_axes(x: V, axes: Shape, keep: bool) -> V:
    """`axes` ascend."""
    out = summed("copy", axes, x._array)
    return record_sum(out if keep else out.squeezed(axes), x, out.shape)


def record_sum(out: Array, x: V, kept: Shape) -> V:
    """`kept` is the shape of `out` with a 1 for each axis that was summed."""
    source = x._array.shape
    return record("sum", out, ("input", x, lambda c: expand(reshape(c, kept), source)))


def broadcast_axes(shape: Shape, whole: Shape) -> Shape:
    """The axes of `whole` along which `shape` is repeated to fill it."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple([axis for axis, size in enumerate(whole) if padded[axis] != size])


def sum_to(x: V, shape: Shape) -> V:
    """Undoes a broadcast from `shape`."""
    source = x._array.shape
    if source == shape:
        return x
    axes = broadcast_axes(shape, source)
    return reshape(sum_axes(x, axes, True) if axes else x, shape)


def infer_shape(call: str, source: Shape, shape: Shape) -> Shape:
    """Fills in a -1."""
    known, count = prod(size for size in shape if size != -1), prod(source)
    if shape.count(-1) == 1 and min(shape) == -1 and known and count % known == 0:
        return tuple(count // known if size == -1 else size for size in shape)
    if min(shape, default=0) < 0 or known != count:
        raise ValueError(
            f"{call}: shape {shape} does not fit the {count} elements of {source}. "
            "The sizes must multiply to that, and one of them may be -1."
        )
    return shape
