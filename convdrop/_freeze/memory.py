"""Tensors of either library as plain memory."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdrop._backend import HOST, Tracing
from convdrop._backend.cpu.in_python import Placed
from convdrop._backend.protocol import Backend
from convdrop._core import dtypes
from convdrop._core.dtypes import DType, uint8
from convdrop._core.layout import Shape, Strides, extent
from convdrop._program.constants import bytes_on_host

# A shape, strides, and the library's own dtype.
Layout = tuple[Shape, Strides, Any]


def byte_extent(layout: Layout) -> tuple[int, int]:
    """From the first element to the lowest byte, and to one past the highest."""
    shape, strides, dtype = layout
    low, high = extent(shape, strides)
    return low * dtype.itemsize, high * dtype.itemsize


def is_empty(layout: Layout) -> bool:
    shape, _, _ = layout
    return 0 in shape


def dtype_name(dtype: Any) -> str:
    """Without the library's prefix."""
    return str(dtype).rpartition(".")[2]


_NATIVE = {dtype.name: dtype for dtype in dtypes.DTYPES}


def native_dtype(dtype: Any) -> DType | None:
    return _NATIVE.get(dtype_name(dtype))


def operand_at(address: int, layout: Layout) -> Placed:
    """An element of a dtype that convdrop lacks becomes a last axis of bytes."""
    (shape, strides, dtype), native = layout, native_dtype(layout[2])
    if native is not None:
        return Placed(address, tuple(shape), strides, native)
    return Placed(address, (*shape, dtype.itemsize), (*[each * dtype.itemsize for each in strides], 1), uint8)


def bytes_at(address: int, size: int) -> Placed:
    return Placed(address, (size,), (1,), uint8)


def raw(address: int, size: int) -> Any:
    """A buffer that does not keep the memory alive."""
    return (ctypes.c_char * size).from_address(address)


def bits_at(address: int, layout: Layout, backend: Backend = HOST) -> NDArray[Any]:
    """The elements where they lie, or a GPU's in a copy, as unsigned integers if there are any that wide."""
    (shape, strides, dtype), (low, high) = layout, byte_extent(layout)
    kind = f"{'u' if dtype.itemsize <= 8 else 'V'}{dtype.itemsize}"
    if low == high:
        return np.empty(shape, kind)
    memory = bytes_on_host(backend, address + low, high - low)
    return np.ndarray(shape, kind, memory, -low, [each * dtype.itemsize for each in strides])


def copy_elements(target: int, source: int, layout: Layout, backend: Backend) -> None:
    """No trace sees it."""
    if backend is HOST:
        bits_at(target, layout)[...] = bits_at(source, layout)
    else:
        with Tracing(None):
            backend.elementwise("copy", layout[2], operand_at(target, layout), (operand_at(source, layout),))


class Overlap(NamedTuple):
    """Tensors whose bytes may be among each other's. Offsets lead from the lowest byte to each first element."""

    members: tuple[int, ...]
    offsets: tuple[int, ...]
    size: int


def overlaps(addresses: Sequence[int], layouts: Sequence[Layout], least: int = 1) -> tuple[Overlap, ...]:
    """Those of at least `least` members, in the order of their first. Empty tensors are in none."""
    spans = [
        (address + low, address + high, at)
        for at, address in enumerate(addresses)
        for low, high in [byte_extent(layouts[at])]
        if low < high
    ]
    spans.sort()
    found, first, end = [], 0, 0
    for after, (_, high, _) in enumerate(spans, 1):
        end = max(end, high)
        if after == len(spans) or spans[after][0] >= end:
            if after - first >= least:
                members, start = tuple(sorted([at for _, _, at in spans[first:after]])), spans[first][0]
                found.append(Overlap(members, tuple([addresses[at] - start for at in members]), end - start))
            first = after
    return tuple(sorted(found))
