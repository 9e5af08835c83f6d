"""Checks of the plain arguments that many calls share."""

import numbers
import operator
from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from convdrop._core.dtypes import DType
from convdrop._core.layout import MAX_ELEMENTS, MAX_RANK, Shape
from convdrop._native.runtime import StandardFloatMode

LARGEST_ARGUMENT = 2**31 - 1

Dims = int | Sequence[int] | None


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


def star_integers(call: str, name: str, values: tuple[Any, ...], keyword: Any = None) -> Shape:
    """For calls that take `f(2, 3)`, `f((2, 3))` or `f(name=(2, 3))`."""
    if keyword is not None:
        if values:
            raise TypeError(f"{call}: {name} is given both by position and by keyword. Pass it once.")
        values = (keyword,)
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
    return type(value) is float or isinstance(value, numbers.Real | np.bool_)


def number(call: str, name: str, value: Any) -> float:
    """Python's own bool, int or float. An int has at most 64 bits."""
    if type(value) is float or type(value) is bool:
        return value
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise OverflowError(f"{call}: {name}={value} does not fit in 64 bits. Pass it as a float.")
        return int(value)
    if not is_number(value):
        raise TypeError(f"{call}: {name} must be a number, not {value!r}.")
    with StandardFloatMode():
        return bool(value) if isinstance(value, np.bool_) else float(value)


def real(call: str, name: str, value: Any, least: float = -inf, most: float = inf) -> float:
    """A float within bounds, and so not NaN."""
    with StandardFloatMode():
        result = float(number(call, name, value))
    if not least <= result <= most:
        bounds = f"from {least} to {most}" if most < inf else f"of at least {least}"
        raise ValueError(f"{call}: {name}={value} is out of range. Pass a number {bounds}.")
    return result


def representable(call: str, value: float, dtype: DType) -> float:
    """A number as an element of `dtype`. One that an integer type cannot hold is refused."""
    if dtype.kind in "fb":
        return value if dtype.kind == "f" else bool(value)
    limits = np.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise OverflowError(f"{call}: {value} does not fit in {dtype}. Pass a value from {limits.min} to {limits.max}.")
    return int(value)


def count(call: str, name: str, value: Any, least: int = 0) -> int:
    result = integer(call, name, value)
    if not least <= result <= MAX_ELEMENTS:
        raise ValueError(f"{call}: {name}={value} is out of range. Pass an integer from {least} to 2**59.")
    return result


def axis(call: str, dim: Any, rank: int) -> int:
    """A dimension that may count from the end. As in PyTorch, a 0-D tensor accepts 0 and -1."""
    index, count = integer(call, "dim", dim), max(rank, 1)
    if not -count <= index < count:
        raise IndexError(f"{call}: dim {index} is out of range. Pass one from {-count} to {count - 1}.")
    return index % count


def axes(call: str, dim: Dims, rank: int) -> Shape:
    """The axes that `dim` names, ascending. None, like an empty list, names them all."""
    chosen = [] if dim is None else [axis(call, item, rank) for item in integers(call, "dim", dim)]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{call}: dim={dim} names an axis twice. Name each once.")
    return tuple(sorted(chosen) if chosen and rank else range(rank))


def items(call: str, name: str, value: Any) -> list[Any]:
    try:
        iterator = iter(value)
    except TypeError:
        raise TypeError(f"{call}: {name} is a {type(value).__name__}. Pass a list, or another iterable.") from None
    return list(iterator)


def choice(call: str, name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{call}: {name}={value!r} is not supported. Pass one of {', '.join(map(repr, options))}.")
    return value


def per_axis(call: str, name: str, values: Shape, rank: int, least: int) -> Shape:
    """One value for each of `rank` axes, from one or from that many."""
    shown = values[0] if len(values) == 1 else values
    if len(values) not in (1, rank):
        raise ValueError(
            f"{call}: {name}={shown} has {len(values)} items. Pass one integer, or one for each of {rank} axes."
        )
    if min(values) < least or max(values) > LARGEST_ARGUMENT:
        raise ValueError(f"{call}: {name}={shown} is out of range. Pass integers from {least} to {LARGEST_ARGUMENT}.")
    return values * (rank // len(values))


def check_elements(call: str, shape: Shape) -> None:
    if min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{call}: shape {shape} is out of range. Sizes start at 0, and their product stops at 2**59.")
