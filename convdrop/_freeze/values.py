"""The values of tensors, as the check of a new program compares and varies them."""

from typing import Any

import numpy as np

from convdrop._backend import HOST
from convdrop._backend.protocol import Backend
from convdrop._freeze.memory import Layout, bits_at, byte_extent, dtype_name

# Above these bits, without the sign, lie the NaNs.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000, "float64": 0x7FF0 << 48}


def values_at(address: int, layout: Layout, backend: Backend = HOST) -> bytes:
    """Equal for equal results. A NaN's sign and payload are outside the contract."""
    bits, name = bits_at(address, layout, backend), dtype_name(layout[2])
    if name in _INFINITY:
        magnitude = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
        bits = np.where(bits & magnitude > bits.dtype.type(_INFINITY[name]), magnitude, bits)
    return bits.tobytes()


_JUDGED = ("float32", "float64")
# Of the largest magnitude in a result.
_TOLERANCE = 1e-3


def are_close(values: bytes, others: bytes, dtype: Any) -> bool:
    """Whether two results of `values_at` differ by no more than rounding could explain. Only floats are judged."""
    if dtype_name(dtype) not in _JUDGED:
        return True
    a, b = (np.nan_to_num(np.frombuffer(each, dtype_name(dtype)), posinf=0, neginf=0) for each in (values, others))
    return bool(np.abs(a / 2 - b / 2).max(initial=0) <= _TOLERANCE * np.abs(a).max(initial=0))


def perturb(address: int, layout: Layout, backend: Backend = HOST) -> None:
    """Gives floats other values. Those that were positive, or between 0 and 1, still are."""
    if dtype_name(layout[2]) in _JUDGED:
        values = bits_at(address, layout, backend).view(dtype_name(layout[2]))
        with np.errstate(all="ignore"):
            values[...] = values * 0.75 + 0.0625
        if backend is not HOST and values.size:
            low, high = byte_extent(layout)
            backend.upload(address + low, values.ctypes.data + low, high - low)
