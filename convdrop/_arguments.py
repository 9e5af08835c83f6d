"""Checks of the plain arguments that many calls share."""

import numbers
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from convdrop._layout import MAX_ELEMENTS, MAX_RANK, Shape

DType = np.dtype[Any]
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)


def integer(call: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{call}: {name} must be an integer, not {value!r}.")


def integers(call: str, name: str, value: Any) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    if (
        isinstance(value, (tuple, list, np.ndarray, Sequence))
        and not isinstance(value, str)
        and getattr(value, "ndim", None) != 0
    ):
        return tuple([item if type(item) is int else integer(call, f"each item of {name}", item) for item in value])
    return (integer(call, name, value),)


def star_integers(call: str, name: str, values: tuple[Any, ...]) -> Shape:
    """For calls that take either `f(2, 3)` or `f((2, 3))`."""
    result = integers(call, name, values[0] if len(values) == 1 else values)
    check_rank(call, len(result))
    return result


def check_rank(call: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise ValueError(f"{call}: a tensor has at most {MAX_RANK} axes, not {rank}. Merge some with reshape.")


def flag(call: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{call}: {name} must be True or False, not {value!r}.")
    return bool(value)


def is_number(value: object) -> bool:
    return type(value) is float or isinstance(value, numbers.Real)


def axis(call: str, dim: Any, rank: int) -> int:
    """A dimension that may count from the end. As in PyTorch, a 0-D tensor accepts 0 and -1."""
    index, count = integer(call, "dim", dim), max(rank, 1)
    if not -count <= index < count:
        raise IndexError(f"{call}: dim {index} is out of range. Pass one from {-count} to {count - 1}.")
    return index % count


def float_dtype(call: str, dtype: Any) -> DType:
    for supported in (float32, float64):
        if dtype is not None and supported == dtype:
            return supported
    raise TypeError(f"{call}: dtype {dtype} is not supported. Pass convdrop.float32 or convdrop.float64.")


def check_elements(call: str, shape: Shape) -> None:
    if min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{call}: shape {shape} is out of range. Sizes start at 0, and their product stops at 2**59.")
