"""Strided elements on a device. Nothing here records a graph."""

from __future__ import annotations

from math import prod

from convdrop import _layout
from convdrop._arguments import DType
from convdrop._backend.protocol import Backend
from convdrop._layout import Shape, Strides


class Storage:
    """What all views of one allocation share. `version` counts the writes in place."""

    __slots__ = ("backend", "owner", "version", "writable")

    def __init__(self, backend: Backend, owner: object, writable: bool = True) -> None:
        self.backend, self.owner, self.writable, self.version = backend, owner, writable, 0


class Array:
    __slots__ = ("address", "dtype", "shape", "storage", "strides")

    def __init__(self, storage: Storage, address: int, shape: Shape, strides: Strides, dtype: DType) -> None:
        self.storage, self.address, self.shape, self.strides, self.dtype = storage, address, shape, strides, dtype

    @staticmethod
    def empty(backend: Backend, dtype: DType, shape: Shape, strides: Strides | None = None) -> Array:
        """`strides` must be dense; the default is row-major."""
        size = prod(shape) * dtype.itemsize
        if size > 8 * _layout.MAX_ELEMENTS:
            raise MemoryError(
                f"cannot allocate {size:,} bytes for shape {shape}. Check the sizes, strides and padding."
            )
        memory = backend.allocate(size)
        strides = _layout.dense_strides(shape) if strides is None else strides
        return Array(Storage(backend, memory), memory.address, shape, strides, dtype)

    def empty_like(self, shape: Shape | None = None, dtype: DType | None = None) -> Array:
        """Dense, with its axes in this array's order."""
        shape = self.shape if shape is None else shape
        strides = _layout.strides_like(shape, self.shape, self.strides)
        return Array.empty(self.storage.backend, self.dtype if dtype is None else dtype, shape, strides)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def view(self, shape: Shape, strides: Strides, offset: int = 0) -> Array:
        return Array(self.storage, self.address + offset * self.dtype.itemsize, shape, strides, self.dtype)

    def broadcast_to(self, shape: Shape) -> Array:
        return (
            self
            if shape == self.shape
            else self.view(shape, _layout.broadcast_strides(self.shape, self.strides, shape))
        )

    def byte_range(self) -> tuple[int, int]:
        low, high = _layout.extent(self.shape, self.strides)
        return self.address + low * self.dtype.itemsize, self.address + high * self.dtype.itemsize

    def assign(self, name: str, a: Array, b: Array | None = None) -> Array:
        """Writes an elementwise operator's values here, with broadcasting."""
        if 0 not in self.shape:
            a = a.broadcast_to(self.shape)
            self.storage.backend.elementwise(name, self, a, a if b is None else b.broadcast_to(self.shape))
        return self

    def copy(self, dtype: DType | None = None) -> Array:
        return self.empty_like(dtype=dtype).assign("copy", self)

    def row_major_copy(self) -> Array:
        return Array.empty(self.storage.backend, self.dtype, self.shape).assign("copy", self)

    def apart_from(self, out: Array) -> Array:
        """This array, or a copy if writing `out` element by element would change it too early."""
        (low, high), (out_low, out_high) = self.byte_range(), out.byte_range()
        same = (self.address, self.shape, self.strides, self.dtype) == (out.address, out.shape, out.strides, out.dtype)
        return self if same or high <= out_low or out_high <= low else self.copy()


def elementwise(name: str, a: Array, b: Array | None = None) -> Array:
    """The result's axes follow those of the first operand that is not itself broadcast."""
    if b is None:
        return a.empty_like().assign(name, a)
    shape = _layout.broadcast_shapes(name, a.shape, b.shape)
    model = b if b.shape == shape and (a.shape != shape or 0 in a.strides) else a
    return model.broadcast_to(shape).empty_like().assign(name, a, b)
