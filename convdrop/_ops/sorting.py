"""Where the largest elements lie. NaN is the largest, and of equal elements the first comes first."""

from math import prod

from convdrop._array import Array, elementwise
from convdrop._core.dtypes import int64
from convdrop._core.windows import Span, Windows
from convdrop._ops import pool
from convdrop._ops.selection import along_axis, gathered

# A long axis is cut into pieces, which gives threads their work. A mark cannot hold a position past 2^32 anyway.
PIECE = 2048


def _comparable(array: Array) -> Array:
    return array.copy(int64) if array.dtype.itemsize == 1 else array


def argmax(array: Array, axis: int) -> Array:
    """With size 1 on `axis`, which is not empty."""
    before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    rows = _comparable(array).reshaped((prod(before), length, prod(after))).permuted((0, 2, 1))
    return _argmax_of_rows(rows).reshaped((*before, 1, *after))


def argmin(array: Array, axis: int) -> Array:
    """A NaN is also the least."""
    array = _comparable(array)
    return argmax(elementwise("bitwise_xor", array, -1) if array.dtype is int64 else elementwise("neg", array), axis)


def _argmax_of_rows(rows: Array) -> Array:
    pieces = -(-rows.shape[2] // PIECE)
    windows = Windows(rows.shape[2:], (pieces,), (Span(PIECE, 0, PIECE, 1, 1),), ())
    marks = rows.empty_like(pool.pooled_shape(rows, windows))
    maxima, indices = pool.run("max", rows, windows, marks), pool.indices_of(marks)
    if pieces == 1:
        return indices
    best = _argmax_of_rows(maxima)
    within = elementwise("bitwise_and", gathered(indices, along_axis(indices.shape, 2, best)), PIECE - 1)
    return elementwise("add_scaled", within, best, PIECE)


def argsort(array: Array, axis: int, descending: bool) -> Array:
    rank, length = len(array.shape), array.shape[axis]
    backwards = range(length - 1, -1, -1)
    keys = _comparable(array).permuted((*range(axis), *range(axis + 1, rank), axis))
    keys = (keys.narrowed(rank - 1, backwards) if descending else keys).row_major_copy()
    order = Array.empty(keys.storage.backend, int64, keys.shape)
    if order.size:
        rows = (order.size // length, length)
        order.storage.backend.argsort(order.reshaped(rows), keys.reshaped(rows))
    if descending:
        order = elementwise("sub", length - 1, order.narrowed(rank - 1, backwards))
    return order.permuted((*range(axis), rank - 1, *range(axis, rank - 1)))
