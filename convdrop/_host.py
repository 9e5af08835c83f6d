"""Between arrays and the host's own values, and from one device to another."""

from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from convdrop._array import Array, Storage
from convdrop._backend import HOST, StandardFloatMode, active_trace, address_of
from convdrop._backend.protocol import Backend
from convdrop._core import dtypes, foreign, layout
from convdrop._core.arguments import check_rank
from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape
from convdrop._sharing import Alias

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_standard_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function whose own arithmetic, on Python floats, must ignore the caller's floating-point mode."""

    @wraps(function)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with StandardFloatMode():
            return function(*arguments, **options)

    return guarded


def share(call: str, name: str, values: NDArray[Any]) -> Array:
    """An array on the same memory."""
    dtype = dtypes.supported(values.dtype)
    if dtype is None:
        raise TypeError(
            f"{call}: {name} has dtype {values.dtype}{'' if values.dtype.isnative else ' (byte-swapped)'}, "
            f"which tensors cannot hold. Convert it with .astype(np.{dtypes.nearest(values.dtype)})."
        )
    if type(values) is not np.ndarray:
        foreign.refuse_masked(call, name, values)
    check_rank(call, values.ndim)
    size, flags = dtype.itemsize, values.flags
    if not flags.aligned and any(stride % size for stride in values.strides):
        raise ValueError(
            f"{call}: {name} has strides of {values.strides} bytes, not whole elements of {size}. Pass a .copy()."
        )
    strides = tuple([stride // size for stride in values.strides])
    origin: Any = values.base
    while isinstance(origin, np.ndarray):
        origin = origin.base
    storage = (
        Alias(origin.storage, values, flags.writeable)
        if type(origin) is _Exported
        else Storage(HOST, values, flags.writeable)
    )
    return Array(storage, address_of(values), values.shape, strides, dtype)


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
    """A NumPy array on the same memory, or a copy if that is on another device."""
    if trace := active_trace():
        trace.note_escape(array, "a conversion to a number, a list or a NumPy array")
    return handed_over(moved(array, HOST))


def handed_over(array: Array) -> NDArray[Any]:
    """`to_numpy` of host memory, for a caller that does not read it."""
    return np.asarray(_Exported(array, tuple([stride * array.dtype.itemsize for stride in array.strides])))


def to_python(array: Array) -> Any:
    """Nested lists, or one number."""
    with StandardFloatMode():
        return to_numpy(array).tolist()


def moved(array: Array, backend: Backend) -> Array:
    """This array if it is there already, or else a dense copy with its axes in the same order."""
    source = array.storage.backend
    if source is backend:
        return array
    if trace := active_trace():
        trace.note_escape(array, f"a move to {backend.device}")
    if HOST not in (source, backend):
        return moved(moved(array, HOST), backend)
    strides = layout.strides_like(array.shape, array.shape, array.strides)
    out = Array.empty(backend, array.dtype, array.shape, strides)
    if array.size:
        dense, size = array.canonical() if strides == array.strides else array.copy(), array.size * array.dtype.itemsize
        if source is HOST:
            backend.upload(out.address, dense.address, size)
        else:
            source.download(out.address, dense.address, size)
        if trace := active_trace():
            trace.note_escape(out, f"a move to {backend.device}")
    return out


def upload(call: str, values: object, dtype: DType, backend: Backend) -> Array:
    """A row-major copy, rounded to nearest whatever the caller's floating-point mode."""
    with StandardFloatMode():
        # Ctrl-C can skip the exit of np.errstate, which keeps its setting in the context.
        converted = copy_context().run(_converted, values, dtype)
    return moved(share(call, "data", converted).canonical(), backend)


def _converted(values: object, dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.array(values, dtype, order="C")


def scalar(value: float, dtype: DType, backend: Backend) -> Array:
    return Array.empty(backend, dtype, (), ()).fill(value)
