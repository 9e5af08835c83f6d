"""Comparisons and bitwise operators. Their results have no gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from convdrop._core.arguments import real
from convdrop._core.dtypes import bool_, int64, uint8
from convdrop._functions.operands import as_tensor, promoted
from convdrop._ops import arithmetic as ops
from convdrop._ops.operator import Operator
from convdrop._ops.selection import count_true

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def _compare(call: str, name: str, a: Any, b: Any) -> Tensor:
    dtype, operands = promoted(call, a, b)
    if dtype is uint8 and any(type(each) is int and not 0 <= each <= 255 for each in operands):
        _, operands = promoted(call, a, b, dtype=int64)
    result: Tensor = ops.compare(name, *operands)
    return result


def eq(input: Tensor, other: Tensor | float) -> Tensor:
    """`input == other`."""
    return _compare("eq", "eq", input, other)


def ne(input: Tensor, other: Tensor | float) -> Tensor:
    """`input != other`."""
    return _compare("ne", "ne", input, other)


def lt(input: Tensor, other: Tensor | float) -> Tensor:
    """`input < other`."""
    return _compare("lt", "lt", input, other)


def le(input: Tensor, other: Tensor | float) -> Tensor:
    """`input <= other`."""
    return _compare("le", "le", input, other)


def gt(input: Tensor, other: Tensor | float) -> Tensor:
    """`input > other`."""
    return _compare("gt", "lt", other, input)


def ge(input: Tensor, other: Tensor | float) -> Tensor:
    """`input >= other`."""
    return _compare("ge", "le", other, input)


def bitwise(operator: Operator, a: Any, b: Any) -> Tensor:
    dtype, operands = promoted(operator.name, a, b)
    if dtype.kind == "f":
        raise TypeError(f"{operator.name}: it is not defined on {dtype}. Pass bool or integer operands.")
    result: Tensor = operator(*operands)
    return result


def invert(input: Tensor) -> Tensor:
    return bitwise(ops.bitwise_xor, input, True if input.dtype is bool_ else -1)


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return _compare("isnan", "ne", input, input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    _, (x,) = promoted("isfinite", as_tensor("isfinite", "input", input).detach(), floats=True)
    return eq(x * 0, 0)


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and equal elements."""
    a, b = as_tensor("equal", "input", input), as_tensor("equal", "other", other)
    return a.shape == b.shape and not count_true(_compare("equal", "ne", a, b)._array)


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `|input - other| <= atol + rtol * |other|` holds for every element."""
    _, (a, b) = promoted(
        "allclose", as_tensor("allclose", "input", input), as_tensor("allclose", "other", other), floats=True
    )
    bound = b.abs() * real("allclose", "rtol", rtol, 0) + real("allclose", "atol", atol, 0)
    close = (a == b) | (isfinite(b) & ((a - b).abs() <= bound))
    return not count_true(invert(close | (isnan(a) & isnan(b)) if equal_nan else close)._array)
