"""Between arrays and the host's own values: NumPy arrays and Python numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._arguments import DType, check_rank, float32, float64
from convdrop._array import Array, Storage
from convdrop._backend import HOST, StandardFloatMode, address_of
from convdrop._backend.protocol import Backend
from convdrop._layout import Shape


def share(call: str, name: str, values: NDArray[Any]) -> Array:
    """An array on the same memory."""
    dtype = float32 if values.dtype == float32 else float64 if values.dtype == float64 else None
    if dtype is None:
        swapped = values.dtype.newbyteorder() in (float32, float64)
        cause, cure = (" (byte-swapped)", values.dtype.name) if swapped else ("", "float32")
        raise TypeError(
            f"{call}: {name} has dtype {values.dtype}{cause}, but must be float32 or float64. "
            f"Convert it with .astype(np.{cure})."
        )
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{call}: {name} is a masked array, and its mask would be ignored. Pass .filled(0).")
    check_rank(call, values.ndim)
    size, flags = dtype.itemsize, values.flags
    if not flags.aligned and any(stride % size for stride in values.strides):
        raise ValueError(
            f"{call}: {name} has strides of {values.strides} bytes, not whole elements of {size}. Pass a .copy()."
        )
    strides = tuple([stride // size for stride in values.strides])
    return Array(Storage(HOST, values, flags.writeable), address_of(values), values.shape, strides, dtype)


class _Exported:
    """Shows NumPy an array, and keeps its memory alive."""

    def __init__(self, array: Array, strides: Shape) -> None:
        self.storage = array.storage
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, not array.storage.writable),
            "shape": array.shape,
            "strides": strides,
            "typestr": array.dtype.str,
        }


def to_numpy(array: Array) -> NDArray[Any]:
    """A NumPy array on the same memory."""
    size = array.dtype.itemsize
    return np.asarray(_Exported(array, tuple([stride * size for stride in array.strides])))


def rounded(values: object, dtype: DType) -> NDArray[Any]:
    """A row-major copy, rounded to nearest whatever the caller's floating-point mode."""
    with StandardFloatMode(), np.errstate(over="ignore"):
        return np.array(values, dtype, order="C")


def upload(call: str, values: NDArray[Any], backend: Backend) -> Array:
    """Hands a fresh host array over to a backend."""
    array = share(call, "data", values)
    array.storage.backend = backend
    return array


def scalar(value: float, like: Array) -> Array:
    return upload("scalar", rounded(value, like.dtype), like.storage.backend)


def fill(out: Array, value: float) -> Array:
    return out.assign("copy", scalar(value, out))
