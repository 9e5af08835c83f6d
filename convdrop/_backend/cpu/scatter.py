"""The CPU's scatter. A float32 element that more than LONGEST_CHAIN values reach adds them in float64."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._backend.cpu.in_python import Placed, in_python
from convdrop._backend.protocol import LONGEST_CHAIN, Operand
from convdrop._core import layout
from convdrop._core.dtypes import DType, float32, float64, int64
from convdrop._core.layout import Shape, Strides
from convdrop._native import repetition, runtime
from convdrop._native.elementwise import ElementwiseStep
from convdrop._native.indexing import ScatterStep
from convdrop._native.step import Step


def _view(memory: NDArray[Any], shape: Shape, strides: Strides, dtype: DType, offset: int = 0) -> Placed:
    return Placed(memory.ctypes.data + offset * dtype.itemsize, shape, strides, dtype)


def _copy(source: Operand, dtype: DType) -> NDArray[Any]:
    out = np.empty(source.shape, dtype)
    dense = _view(out, source.shape, layout.row_major_strides(source.shape), dtype)
    ElementwiseStep(f"to_{dtype}", source.dtype, dense, [source])(dense.address, source.address)
    return out


def _varying(target: Operand, offsets: Operand) -> Placed:
    """The offsets, without the axes along which a whole slice goes to as many targets."""
    axes = zip(offsets.shape, offsets.strides, target.strides, strict=True)
    shape = tuple([1 if step and not stride else size for size, stride, step in axes])
    return Placed(offsets.address, shape, offsets.strides, int64)


def _scatter(target: Operand, values: Operand, offsets: Operand, add: bool) -> None:
    ScatterStep(target, values, offsets, add)(target.address, values.address, offsets.address)


def prepare(target: Operand, values: Operand, offsets: Operand, add: bool) -> Step:
    """`Backend.scatter`. The layouts rule out a long chain in nearly every call; in the others, the offsets decide."""
    choices = prod([size for size, step in zip(target.shape, target.strides, strict=True) if not step])
    if add and target.dtype is float32 and choices > LONGEST_CHAIN:
        return in_python(_add)(target, values, offsets)
    return ScatterStep(target, values, offsets, add)


def _add(target: Operand, values: Operand, offsets: Operand) -> None:
    if repetition.most_repeats(_varying(target, offsets)) > LONGEST_CHAIN:
        _add_with_long_chains(target, values, offsets)
    else:
        _scatter(target, values, offsets, True)


def _add_with_long_chains(target: Operand, values: Operand, offsets: Operand) -> None:
    """Adds everything in both precisions, and keeps for each target the sum that its count asks for."""
    shape, strides = target.shape, target.strides
    (low, high), places = layout.extent(shape, strides), _copy(_varying(target, offsets), int64)
    low, high = low + int(places.min()), high + int(places.max())
    reached = Placed(target.address + low * float32.itemsize, (high - low,), (1,), float32)
    sums, wide = _copy(reached, float64), _copy(values, float64)
    counts, one = np.zeros(high - low, int64), np.ones(1, int64)
    _scatter(target, values, offsets, True)
    dense, nowhere = layout.row_major_strides(shape), (0,) * len(shape)
    _scatter(_view(sums, shape, strides, float64, -low), _view(wide, shape, dense, float64), offsets, True)
    _scatter(_view(counts, shape, strides, int64, -low), _view(one, shape, nowhere, int64), offsets, True)
    chosen = np.flatnonzero(counts > LONGEST_CHAIN).astype(int64)
    if chosen.size:
        with runtime.StandardFloatMode(), np.errstate(over="ignore"):
            rounded = sums[chosen].astype(float32)
        start = Placed(reached.address, chosen.shape, (0,), float32)
        _scatter(start, _view(rounded, chosen.shape, (1,), float32), _view(chosen, chosen.shape, (1,), int64), False)
