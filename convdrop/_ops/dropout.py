"""Dropout, which is its own adjoint: the backward pass draws the mask again."""

from convdrop._array import Array
from convdrop._backend import StandardFloatMode
from convdrop._backend.protocol import Draw, Mask
from convdrop._graph.record import record
from convdrop._graph.variable import V


def make_mask(draw: Draw, p: float, first: int) -> Mask | None:
    """None keeps nothing."""
    with StandardFloatMode():
        return None if p == 1 else Mask(draw, first, int(p * 2**32), 1 / (1 - p))


def dropout(x: V, mask: Mask | None, drawn_axes: int, out: Array | None = None) -> V:
    """One draw is made for each index of the first `drawn_axes` axes. `out` may be `x`'s own array."""
    array, backend = x._array, x._array.storage.backend
    out = array.empty_like() if out is None else out
    if mask is None or 0 in array.shape:
        out.fill(0)
    elif drawn_axes == len(array.shape):
        backend.dropout(out, array, mask)
    else:
        shape = array.shape[:drawn_axes] + (1,) * (len(array.shape) - drawn_axes)
        scales = Array.empty(backend, array.dtype, shape).fill(1)
        backend.dropout(scales, scales, mask)
        out.assign("scale_or_drop", array, scales)
    return record("dropout", out, ("input", x, lambda c: dropout(c, mask, drawn_axes)))
