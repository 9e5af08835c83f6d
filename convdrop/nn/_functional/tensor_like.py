"""Lets the functions of `nn` take NumPy arrays as well as tensors."""

from typing import Any, TypeVar, cast

from numpy.typing import NDArray

from convdrop._functions.operands import as_floats
from convdrop._ops.checks import check_same_kind
from convdrop._tensor import Tensor

TensorLike = Tensor | NDArray[Any]
# What a function returns when its other operands are of the same kind as its first.
Same = TypeVar("Same", Tensor, NDArray[Any])


def as_partner(call: str, name: str, value: object, first_name: str, first: Tensor) -> Tensor:
    """An operand that must have the first one's dtype and device."""
    partner = as_floats(call, name, value)
    a, b = first._array, partner._array
    if a.dtype is not b.dtype or a.storage.backend is not b.storage.backend:
        check_same_kind(call, first_name, first, name, partner)
    return partner


def returned(result: Tensor, first: Same, *others: object, overwritten: bool = False) -> Same:
    """A NumPy array if no operand was a tensor."""
    if overwritten:
        return first
    any_tensor = isinstance(first, Tensor) or any(isinstance(operand, Tensor) for operand in others)
    return cast(Same, result if any_tensor else result.numpy())
