"""Sums and maxima over windows of the last axes, and their adjoints."""

from math import prod

from convdrop._array import Array, elementwise
from convdrop._backend.protocol import LONGEST_CHAIN, PoolMode
from convdrop._core.dtypes import float32, float64, int64
from convdrop._core.layout import Shape
from convdrop._core.windows import WHOLE_AXIS, Windows
from convdrop._graph.mode import state
from convdrop._graph.record import record
from convdrop._graph.variable import V
from convdrop._ops.selection import along_axis, gather
from convdrop._ops.views import reshape


def pooled_shape(array: Array, windows: Windows) -> Shape:
    return (*array.shape[: -len(windows.reads)], *windows.output_size)


def run(mode: PoolMode, array: Array, windows: Windows, marks: Array | None = None) -> Array:
    """`array` has one or two axes before the pooled ones."""
    rank, out = len(windows.reads), array.empty_like(pooled_shape(array, windows))

    def on_five_axes(each: Array) -> Array:
        shape, strides = (
            (filler, *values[:-rank])[-2:] + (filler,) * (3 - rank) + values[-rank:]
            for values, filler in ((each.shape, 1), (each.strides, 0))
        )
        return each.view(shape, strides)

    if out.size:
        spans = (WHOLE_AXIS,) * (3 - rank) + windows.reads
        out.storage.backend.pool(mode, on_five_axes(out), on_five_axes(array), marks and on_five_axes(marks), spans)
    return out


def _added(mode: PoolMode, array: Array, windows: Windows, marks: Array | None = None) -> Array:
    """A window that is too long for a chain in float32 is added in float64."""
    if array.dtype is not float32 or windows.longest <= LONGEST_CHAIN:
        return run(mode, array, windows, marks)
    if marks is not None:
        wide = indices_of(marks)
        marks = Array(wide.storage, wide.address, wide.shape, wide.strides, float64)
    return run(mode, array.copy(float64), windows, marks).copy(float32)


def indices_of(marks: Array) -> Array:
    return marks if marks.dtype is int64 else elementwise("mark_to_index", marks, result=int64)


def window_sum(x: V, windows: Windows) -> V:
    return record("pool", _added("sum", x._array, windows), ("input", x, lambda c: window_sum(c, windows.adjoint)))


def window_max(x: V, windows: Windows, marked: bool) -> tuple[V, Array | None]:
    """The maxima, and their marks if those are asked for or a gradient will need them."""
    marks = None
    if marked or (state.recording and x._requires_grad):
        marks = x._array.empty_like(pooled_shape(x._array, windows))
    return record("max_pool", run("max", x._array, windows, marks), ("input", x, _unmark, marks, windows)), marks


def _unmark(c: V, marks: Array, windows: Windows) -> V:
    out = _added("unmark", c._array, windows.adjoint, marks)
    return record("max_pool backward", out, ("grad_output", c, _marked, marks, windows))


def _marked(x: V, marks: Array, windows: Windows) -> V:
    leading = marks.shape[: -len(windows.reads)]
    flat = reshape(x, (*leading, prod(windows.input_size)))
    indices = indices_of(marks).reshaped((*leading, prod(windows.output_size)))
    return reshape(gather(flat, along_axis(flat._array.shape, len(leading), indices)), marks.shape)
