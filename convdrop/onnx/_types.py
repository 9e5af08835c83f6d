"""ONNX's element types, and the native dtypes that hold them."""

from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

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
_INTEGERS = NARROW | {TensorProto.INT64: (64, -(2**63)), TensorProto.UINT8: (8, 0), TensorProto.BOOL: (1, 0)}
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


def name_of(elem_type: int) -> str:
    """As schemas and ONNX Runtime spell it."""
    return f"tensor({_NAMES.get(elem_type, elem_type)})"


def type_name(info: ValueInfoProto) -> str:
    """That of a tensor, or a word such as "sequence"."""
    field = info.type.WhichOneof("value")
    return name_of(info.type.tensor_type.elem_type) if field == "tensor_type" else str(field).removesuffix("_type")


def range_of(elem_type: int) -> tuple[float, float]:
    """Its least and its greatest value."""
    if HELD_IN[elem_type].kind == "f":
        return -inf, inf
    bits, least = _INTEGERS[elem_type]
    return least, least + 2**bits - 1


def numpy_dtype(elem_type: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(elem_type)


@_host.in_standard_mode
def held(values: NDArray[Any], elem_type: int) -> Tensor:
    """Row-major, and on the same memory if that will do."""
    return Tensor._of(_host.share("run", "an input", np.require(values, HELD_IN[elem_type], ["C", "A"])))


def as_array(tensor: Tensor, elem_type: int) -> NDArray[Any]:
    values = _host.to_numpy(tensor._array)
    return values.astype(numpy_dtype(elem_type)) if elem_type in NARROW or elem_type in HALVES else values


def wrapped(x: Tensor, elem_type: int) -> Tensor:
    """Into the range of a narrower integer, as its own arithmetic would overflow."""
    bits, least = NARROW[elem_type]
    low_bits: Tensor = (x - least) & (2**bits - 1)
    return low_bits + least


def rounded(x: Tensor, elem_type: int) -> Tensor:
    """To the nearest 16-bit float, and the even one of two. Each sum below drops just the bits that the type lacks."""
    bits, exponent = HALVES[elem_type]
    size = x.to(float64).abs().clamp(max=float(2 ** (exponent + 1)))
    scaled, shift = size * float(2 ** (53 - bits) + 1), 3 / 2 ** (exponent + bits - 53)
    near = where(size < 2 / 2**exponent, (size + shift) - shift, scaled - (scaled - size))
    near = where(near == float(2 ** (exponent + 1)), inf, near)
    return where(x == 0, x.to(float64), where(x < 0, -near, near)).to(float32)
