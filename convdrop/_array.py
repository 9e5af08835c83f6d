"""Strided elements on a device. Nothing here records a graph."""

from __future__ import annotations

from functools import lru_cache, reduce
from math import prod

from convdrop._backend.protocol import Backend
from convdrop._core import layout as _layout
from convdrop._core.dtypes import DType, bool_
from convdrop._core.layout import Shape, Strides


class Storage:
    """What all views of one allocation share. `version` counts the writes in place.

    It is `exposed` if code outside convdrop may write to it, and so a bool in it may be any byte.
    """

    __slots__ = ("__weakref__", "backend", "exposed", "owner", "version", "writable")

    def __init__(self, backend: Backend, owner: object, writable: bool = True, exposed: bool = True) -> None:
        self.backend, self.owner, self.writable, self.exposed, self.version = backend, owner, writable, exposed, 0

    @property
    def root(self) -> Storage:
        """The storage that keeps the version."""
        return self


class Array:
    __slots__ = ("address", "dtype", "shape", "storage", "strides")

    def __init__(self, storage: Storage, address: int, shape: Shape, strides: Strides, dtype: DType) -> None:
        self.storage, self.address, self.shape, self.strides, self.dtype = storage, address, shape, strides, dtype

    @staticmethod
    def empty(backend: Backend, dtype: DType, shape: Shape, strides: Strides | None = None) -> Array:
        """`strides` must be dense; the default is row-major."""
        size = prod(shape) * dtype.itemsize
        if size > _layout.MAX_ELEMENTS:
            raise MemoryError(
                f"cannot allocate {size:,} bytes for shape {shape}. Check the sizes, strides and padding."
            )
        memory = backend.allocate(size)
        strides = _layout.row_major_strides(shape) if strides is None else strides
        return Array(Storage(backend, memory, True, False), memory.address, shape, strides, dtype)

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

    def reshaped(self, shape: Shape) -> Array:
        """A view where the strides allow one."""
        strides = _layout.reshaped_strides(self.shape, self.strides, shape)
        return self.row_major_copy().reshaped(shape) if strides is None else self.view(shape, strides)

    def permuted(self, order: Shape) -> Array:
        return self.view(tuple([self.shape[axis] for axis in order]), tuple([self.strides[axis] for axis in order]))

    def squeezed(self, axes: Shape) -> Array:
        """Without `axes`, which have size 1."""
        others = [axis for axis in range(len(self.shape)) if axis not in axes]
        return self.view(tuple([self.shape[axis] for axis in others]), tuple([self.strides[axis] for axis in others]))

    def narrowed(self, axis: int, chosen: range) -> Array:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step
        return self.view(tuple(shape), tuple(strides), self.strides[axis] * chosen.start if chosen else 0)

    def byte_range(self) -> tuple[int, int]:
        low, high = _layout.extent(self.shape, self.strides)
        return self.address + low * self.dtype.itemsize, self.address + high * self.dtype.itemsize

    def overwritten(self) -> Array:
        """Counts a write in place. Call it before the write, since Ctrl-C takes effect right after a kernel."""
        self.storage.version += 1
        return self

    def assign(self, name: str, *operands: Array | float, dtype: DType | None = None) -> Array:
        """Writes an operator's values here, with broadcasting. `dtype` is its T, if that is not this array's."""
        if 0 not in self.shape:
            dtype = self.dtype if dtype is None else dtype
            self.storage.backend.elementwise(
                name, dtype, self, _canonical_bools(operands) if dtype is bool_ else operands
            )
        return self

    def canonical(self) -> Array:
        """This array, or a copy in which True is the byte 1. Kernels compute on the bytes, and Pillow's True is 255."""
        if self.dtype is not bool_ or not self.storage.exposed or 0 in self.shape:
            return self
        out = self.empty_like()
        self.storage.backend.elementwise("to_bool", bool_, out, (self,))
        return out

    def fill(self, source: Array | float) -> Array:
        """Copies, broadcasts and converts."""
        if isinstance(source, Array) and source.dtype is not self.dtype:
            return self.assign(f"to_{self.dtype}", source, dtype=source.dtype)
        return self.assign("copy", source)

    def copy(self, dtype: DType | None = None) -> Array:
        return self.empty_like(dtype=dtype).fill(self)

    def row_major_copy(self) -> Array:
        return Array.empty(self.storage.backend, self.dtype, self.shape).fill(self)

    def overlaps(self, other: Array) -> bool:
        (low, high), (other_low, other_high) = self.byte_range(), other.byte_range()
        return low < other_high and other_low < high

    def apart_from(self, out: Array) -> Array:
        """This array, or a copy if writing `out` element by element would change it too early."""
        if self is out:
            return self
        same = (self.address, self.shape, self.strides, self.dtype) == (out.address, out.shape, out.strides, out.dtype)
        return self.copy() if not same and self.overlaps(out) else self


def _canonical_bools(operands: tuple[Array | float, ...]) -> tuple[Array | float, ...]:
    """`Array.canonical` of each. Mostly none is exposed, and then nothing is built."""
    for operand in operands:
        if type(operand) is Array and operand.storage.exposed:
            return tuple([each.canonical() if type(each) is Array else each for each in operands])
    return operands


@lru_cache(maxsize=4096)
def _result_layout(name: str, layouts: tuple[tuple[Shape, Strides], ...]) -> tuple[Shape, Strides]:
    """The result's axes follow those of the first operand that is not itself broadcast."""
    shape = reduce(lambda a, b: _layout.broadcast_shapes(name, a, b), [shape for shape, _ in layouts])
    model = min(layouts, key=lambda layout: (layout[0] != shape, 0 in layout[1]))
    return shape, _layout.strides_like(shape, shape, _layout.broadcast_strides(*model, shape))


def elementwise(name: str, *operands: Array | float, result: DType | None = None) -> Array:
    """The operator's T is the dtype of the last array, which is also the result's unless one is given."""
    layouts = []
    for operand in operands:
        if type(operand) is Array:
            layouts.append((operand.shape, operand.strides))
            last = operand
    shape, strides = _result_layout(name, tuple(layouts))
    dtype, backend = last.dtype, last.storage.backend
    out = Array.empty(backend, dtype if result is None else result, shape, strides)
    if 0 not in shape:
        backend.elementwise(name, dtype, out, _canonical_bools(operands) if dtype is bool_ else operands)
    return out


@lru_cache(maxsize=4096)
def _sum_layout(term: str, axes: Shape, layouts: tuple[tuple[Shape, Strides], ...]) -> tuple[Shape, Shape, Strides]:
    """The shape of the terms, then the result's shape and strides."""
    shape, strides = _result_layout(term, layouts)
    kept = _layout.reduced_shape(shape, axes)
    return shape, kept, _layout.strides_like(kept, shape, strides)


def summed(term: str, axes: Shape, *operands: Array) -> Array:
    """The sum of an operator's values, with size 1 on `axes`."""
    shape, kept, strides = _sum_layout(term, axes, tuple([(array.shape, array.strides) for array in operands]))
    backend = operands[0].storage.backend
    out = Array.empty(backend, operands[0].dtype, kept, strides)
    if 0 in shape:
        return out.fill(0)
    backend.sum(term, out, shape, operands)
    return out
