"""`__cuda_array_interface__`, version 3, in both directions."""

from typing import Any

import numpy as np

from convdrop import _sharing
from convdrop._array import Array, Storage
from convdrop._backend.cuda.interop import LEGACY_DEFAULT_STREAM, borrow
from convdrop._core import dtypes, layout
from convdrop._core.arguments import check_elements, check_rank


def describe(array: Array) -> dict[str, Any]:
    _sharing.note_export(array)
    row_major = layout.is_dense(array.shape, array.strides)
    return {
        "version": 3,
        "data": (array.address if array.size else 0, not array.storage.writable),
        "shape": array.shape,
        "strides": None if row_major else tuple(stride * array.dtype.itemsize for stride in array.strides),
        "typestr": array.dtype.str,
        "stream": LEGACY_DEFAULT_STREAM,
    }


def share(call: str, owner: Any) -> Array:
    """An array on the same memory, once the work on the owner's stream is done."""
    fields = owner.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise TypeError(f"{call}: the array has a mask, which would be ignored. Fill the masked elements first.")
    dtype, shape = dtypes.checked(call, np.dtype(fields["typestr"])), tuple(map(int, fields["shape"]))
    check_rank(call, len(shape))
    check_elements(call, shape)
    (address, read_only), steps = fields["data"], fields.get("strides")
    if steps and len(steps) != len(shape):
        raise ValueError(f"{call}: strides {steps} do not fit shape {shape}. There must be one for each axis.")
    if any(value % dtype.itemsize for value in (address, *(steps or ()))):
        raise ValueError(
            f"{call}: address {address:#x} and strides {steps} must be multiples of {dtype.itemsize} bytes. "
            "Pass a copy."
        )
    strides = tuple(int(step) // dtype.itemsize for step in steps) if steps else layout.row_major_strides(shape)
    backend, owner = borrow(call, owner, None if 0 in shape else address, fields)
    return _sharing.imported(Array(Storage(backend, owner, not read_only), address, shape, strides, dtype))
