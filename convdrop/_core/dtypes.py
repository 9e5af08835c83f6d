"""The element types, and which one a mix of them is computed in."""

from collections.abc import Iterable
from typing import Any

import numpy as np

DType = np.dtype[Any]
bool_: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
int64: DType = np.dtype(np.int64)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

# Narrowest first. Arrays hold these very objects, so `is` compares them.
DTYPES = (bool_, uint8, int64, float32, float64)
_BY_VALUE = {dtype: dtype for dtype in DTYPES}
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}
_OF_NUMBER = {bool: bool_, int: int64, float: float32}


def supported(dtype: DType) -> DType | None:
    return _BY_VALUE.get(dtype)


def nearest(dtype: DType) -> DType:
    """The dtype to advise for one that tensors cannot hold."""
    return supported(dtype.newbyteorder("=")) or (int64 if dtype.kind in "iu" else float32)


def checked(call: str, dtype: Any) -> DType:
    for candidate in DTYPES:
        if isinstance(dtype, np.dtype | type | str) and candidate == dtype:
            return candidate
    raise TypeError(f"{call}: dtype {dtype} is not supported. Pass convdrop.float32, float64, int64, uint8 or bool.")


def check_float(call: str, name: str, dtype: DType) -> None:
    if dtype.kind != "f":
        raise TypeError(
            f"{call}: {name} has dtype {dtype}, but must be float32 or float64. "
            "Convert it with .float(), or with .astype(np.float32) in NumPy."
        )


def can_hold(target: DType, source: DType) -> bool:
    """Whether a result may be written to a tensor of another dtype."""
    return _CATEGORY[target.kind] >= _CATEGORY[source.kind]


def of_number(value: float) -> DType:
    return _OF_NUMBER[type(value)]


def common(operands: Iterable[tuple[int, DType]]) -> DType:
    """As in PyTorch, from each operand's standing: 0 if it has axes, 1 if it is a 0-D tensor, 2 if a number.

    An operand that stands behind another only counts if it is of a higher kind: bool, then integer, then float.
    """
    return max(operands, key=lambda each: (_CATEGORY[each[1].kind], -each[0], each[1].itemsize))[1]
