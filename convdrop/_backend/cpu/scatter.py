"""The CPU's scatter, for the float32 targets that so many values reach that they are added in float64."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdrop._backend.protocol import LONGEST_CHAIN, Operand
from convdrop._core import layout
from convdrop._core.dtypes import DType, float32, float64, int64
from convdrop._core.layout import Shape, Strides
from convdrop._native import elementwise, indexing, repetition, runtime


class _View(NamedTuple):
    address: int
    shape: Shape
    strides: Strides
    dtype: DType


def _view(memory: NDArray[Any], shape: Shape, strides: Strides, dtype: DType, offset: int = 0) -> Any:
    return _View(memory.ctypes.data + offset * dtype.itemsize, shape, strides, dtype)


def _copy(source: Any, dtype: DType) -> NDArray[Any]:
    out = np.empty(source.shape, dtype)
    dense = _view(out, source.shape, layout.row_major_strides(source.shape), dtype)
    elementwise.apply(f"to_{dtype}", source.dtype, dense, [source])
    return out


def _varying(target: Operand, offsets: Operand) -> Any:
    """The offsets, without the axes along which a whole slice goes to as many targets."""
    axes = zip(offsets.shape, offsets.strides, target.strides, strict=True)
    shape = tuple([1 if step and not stride else size for size, stride, step in axes])
    return _View(offsets.address, shape, offsets.strides, int64)


def may_have_long_chain(target: Operand, offsets: Operand) -> bool:
    choices = prod([size for size, step in zip(target.shape, target.strides, strict=True) if not step])
    return (
        target.dtype is float32
        and choices > LONGEST_CHAIN
        and repetition.most_repeats(_varying(target, offsets)) > LONGEST_CHAIN
    )


def add_with_long_chains(target: Operand, values: Operand, offsets: Operand) -> None:
    """Adds everything in both precisions, and keeps for each target the sum that its count asks for."""
    shape, strides = target.shape, target.strides
    (low, high), places = layout.extent(shape, strides), _copy(_varying(target, offsets), int64)
    low, high = low + int(places.min()), high + int(places.max())
    reached: Any = _View(target.address + low * float32.itemsize, (high - low,), (1,), float32)
    sums, wide = _copy(reached, float64), _copy(values, float64)
    counts, one = np.zeros(high - low, int64), np.ones(1, int64)
    indexing.scatter(target, values, offsets, True)
    dense, nowhere = layout.row_major_strides(shape), (0,) * len(shape)
    indexing.scatter(_view(sums, shape, strides, float64, -low), _view(wide, shape, dense, float64), offsets, True)
    indexing.scatter(_view(counts, shape, strides, int64, -low), _view(one, shape, nowhere, int64), offsets, True)
    chosen = np.flatnonzero(counts > LONGEST_CHAIN).astype(int64)
    if chosen.size:
        with runtime.StandardFloatMode(), np.errstate(over="ignore"):
            rounded = sums[chosen].astype(float32)
        start: Any = _View(reached.address, chosen.shape, (0,), float32)
        indexing.scatter(
            start, _view(rounded, chosen.shape, (1,), float32), _view(chosen, chosen.shape, (1,), int64), False
        )
