"""ONNX's element types, and the native dtypes that hold them."""

from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from convdrop import _host
from convdrop._core.dtypes import DType, bool_, float32, float64, int64, uint8
from convdrop._functions.arithmetic import where
from convdrop._tensor import Tensor

# For each narrower integer, its bits and its least value.
NARROW: dict[int, tuple[int, int]] = {
    TensorProto.INT8: (8, -(2**7)),
    TensorProto.INT16: (16, -(2**15)),
    TensorProto.INT32: (32, -(2**31)),
    TensorProto.UINT16: (16, 0),
    TensorProto.UINT32: (32, 0),
}
# For each 16-bit float, the bits of its significand, and its largest exponent.
HALVES: dict[int, tuple[int, int]] = {TensorProto.FLOAT16: (11, 15), TensorProto.BFLOAT16: (8, 127)}
HELD_IN: dict[int, DType] = {
    TensorProto.FLOAT: float32,
    TensorProto.DOUBLE: float64,
    **dict.fromkeys(HALVES, float32),
    TensorProto.INT64: int64,
    **dict.fromkeys(NARROW, int64),
    TensorProto.UINT8: uint8,
    TensorProto.BOOL: bool_,
}
_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()}
NUMBERS = {f"tensor({name})": number for number, name in _NAMES.items()}


def name_of(kind: int) -> str:
    """As schemas and ONNX Runtime spell it."""
    return f"tensor({_NAMES.get(kind, kind)})"


def numpy_dtype(kind: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(kind)


@_host.in_standard_mode
def held(values: NDArray[Any], kind: int) -> Tensor:
    """Row-major, and on the same memory if that will do."""
    return Tensor._of(_host.share("run", "an input", np.require(values, HELD_IN[kind], ["C", "A"])))


def as_array(tensor: Tensor, kind: int) -> NDArray[Any]:
    values = _host.to_numpy(tensor._array)
    return values.astype(numpy_dtype(kind)) if kind in NARROW or kind in HALVES else values


def wrapped(x: Tensor, kind: int) -> Tensor:
    bits, least = NARROW[kind]
    low_bits: Tensor = (x - least) & (2**bits - 1)
    return low_bits + least


def rounded(x: Tensor, kind: int) -> Tensor:
    """To the nearest 16-bit float, and the even one of two. Each sum below drops just the bits that the type lacks."""
    bits, exponent = HALVES[kind]
    size = x.to(float64).abs().clamp(max=float(2 ** (exponent + 1)))
    scaled, shift = size * float(2 ** (53 - bits) + 1), 3 / 2 ** (exponent + bits - 53)
    near = where(size < 2 / 2**exponent, (size + shift) - shift, scaled - (scaled - size))
    near = where(near == float(2 ** (exponent + 1)), inf, near)
    return where(x == 0, x.to(float64), where(x < 0, -near, near)).to(float32)
