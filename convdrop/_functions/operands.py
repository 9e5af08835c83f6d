"""Checks operands, and brings several to one dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from convdrop import _host
from convdrop._core import dtypes, layout
from convdrop._core.arguments import is_number, number
from convdrop._core.dtypes import DType, float32
from convdrop._graph.variable import Variable
from convdrop._ops.checks import check_same_device
from convdrop._ops.views import cast

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether `obj` is a convdrop tensor."""
    return isinstance(obj, Variable)


def as_tensor(call: str, name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        value = Variable._of(_host.share(call, name, value))
    if not is_tensor(value):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        way = "convdrop.from_dlpack" if hasattr(value, "__dlpack__") else "convdrop.tensor"
        raise TypeError(f"{call}: {name} is a {kind}. Pass a convdrop.Tensor or a NumPy array; {way}() makes one.")
    return value


def as_tensors(call: str, name: str, value: Any) -> list[Tensor]:
    """One tensor or several, as a list."""
    items = list(value) if hasattr(value, "__iter__") and not isinstance(value, Variable | np.ndarray) else [value]
    if not items or not all(isinstance(item, Variable) for item in items):
        kinds = [type(item).__name__ for item in items]
        raise TypeError(f"{call}: {name} holds {kinds}. Pass a Tensor or a non-empty sequence of them.")
    return items


def as_floats(call: str, name: str, value: Any) -> Tensor:
    if isinstance(value, Variable) and value._array.dtype.kind == "f":
        return value  # type: ignore[return-value]
    x = as_tensor(call, name, value)
    dtypes.check_float(call, name, x._array.dtype)
    return x


def input_in_dtype(call: str, input: Any, dtype: Any) -> Tensor:
    """For a call whose `dtype` argument, unless it is None, converts the input first."""
    x = as_tensor(call, "input", input)
    return x if dtype is None else cast(x, dtypes.checked(call, dtype))


def uploaded(values: Any, like: Tensor, dtype: DType | None = None) -> Tensor:
    """A constant on a tensor's device, and by default in its dtype."""
    return like._of(_host.upload("a constant", values, dtype or like.dtype, like._array.storage.backend))


def as_operand(call: str, value: Any) -> Any:
    """A tensor, or one of Python's own numbers."""
    if isinstance(value, Variable):
        return value
    return number(call, "an operand", value) if is_number(value) else as_tensor(call, "an operand", value)


def common_dtype(operands: list[Any]) -> DType:
    return dtypes.common(
        (0 if each._array.shape else 1, each._array.dtype)
        if isinstance(each, Variable)
        else (2, dtypes.of_number(each))
        for each in operands
    )


def promoted(call: str, *values: Any, floats: bool = False, dtype: DType | None = None) -> tuple[DType, list[Any]]:
    """Operands on one device and in one dtype: the given one, or else their common one. `floats` rules out integers."""
    if dtype is None and len(values) == 2 and isinstance(values[0], Variable) and isinstance(values[1], Variable):
        # The commonest call needs none of what follows, which costs a fifth of a small one.
        a, b = values[0]._array, values[1]._array
        if a.dtype is b.dtype and a.dtype.kind == "f" and a.shape == b.shape and a.storage.backend is b.storage.backend:
            return a.dtype, list(values)
    operands = [as_operand(call, value) for value in values]
    tensors = [each for each in operands if isinstance(each, Variable)]
    if not tensors:
        raise TypeError(f"{call}: it was given only numbers. Make one of them a tensor with convdrop.tensor().")
    shape, first = tensors[0]._array.shape, tensors[0]._array.dtype
    alike = first.kind == "f"
    for other in tensors[1:]:
        check_same_device(call, "one operand", tensors[0], "another", other)
        shape, alike = layout.broadcast_shapes(call, shape, other._array.shape), alike and other._array.dtype is first
    if alike and dtype is None:
        return first, operands
    dtype = dtype or common_dtype(operands)
    dtype = float32 if floats and dtype.kind != "f" else dtype
    return dtype, [cast(each, dtype) if isinstance(each, Variable) else each for each in operands]
