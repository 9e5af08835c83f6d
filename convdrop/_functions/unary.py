"""Elementwise functions of one operand."""

from __future__ import annotations

from typing import TYPE_CHECKING

from convdrop._core.dtypes import float32
from convdrop._functions.arithmetic import div, refuse_bools
from convdrop._functions.operands import as_tensor
from convdrop._ops import activation
from convdrop._ops import arithmetic as ops
from convdrop._ops.operator import Operator
from convdrop._ops.views import cast, clone

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def _in_floats(operator: Operator, input: Tensor) -> Tensor:
    x = as_tensor(operator.name, "input", input)
    return operator(x if x.dtype.kind == "f" else cast(x, float32))


def _in_own_dtype(operator: Operator, input: Tensor) -> Tensor:
    x = as_tensor(operator.name, "input", input)
    refuse_bools(operator.name, x.dtype)
    return operator(x)


def _rounded(operator: Operator, input: Tensor) -> Tensor:
    x = as_tensor(operator.name, "input", input)
    return operator(x) if x.dtype.kind == "f" else clone(x)


def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return _in_own_dtype(ops.neg, input)


def abs(input: Tensor) -> Tensor:
    """The size of each element."""
    return _in_own_dtype(ops.absolute, input)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element, and 0 for NaN."""
    return _in_own_dtype(ops.sign, input)


def relu(input: Tensor) -> Tensor:
    """Each element that is positive or NaN, and 0 for the rest."""
    return _in_own_dtype(activation.relu, input)


def round(input: Tensor) -> Tensor:
    """The nearest whole number, and the even one of two. The gradient is 0."""
    return _rounded(ops.round_, input)


def floor(input: Tensor) -> Tensor:
    """Each element rounded down. The gradient is 0."""
    return _rounded(ops.floor, input)


def ceil(input: Tensor) -> Tensor:
    """Each element rounded up. The gradient is 0."""
    return _rounded(ops.ceil, input)


def sqrt(input: Tensor) -> Tensor:
    """The square root of each element."""
    return _in_floats(ops.sqrt, input)


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return _in_floats(ops.rsqrt, input)


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return div(1, as_tensor("reciprocal", "input", input))


def exp(input: Tensor) -> Tensor:
    """e to the power of each element."""
    return _in_floats(ops.exp, input)


def log(input: Tensor) -> Tensor:
    """The natural logarithm of each element."""
    return _in_floats(ops.log, input)


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2 of each element."""
    return _in_floats(ops.log2, input)


def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, which stays accurate near 0."""
    return _in_floats(ops.log1p, input)


def erf(input: Tensor) -> Tensor:
    """The error function of each element."""
    return _in_floats(ops.erf, input)


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, which stays accurate in the tail."""
    return _in_floats(ops.erfc, input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return _in_floats(activation.tanh, input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return _in_floats(activation.sigmoid, input)


def square(input: Tensor) -> Tensor:
    """`input * input`."""
    return ops.whole_power(as_tensor("square", "input", input), 2)


class UnaryMethods:
    """A base of `Tensor`. It stands here so that a new function becomes a method in the file that defines it."""

    __slots__ = ()

    neg, abs, sign, relu, square = neg, abs, sign, relu, square
    round, floor, ceil, sqrt, rsqrt = round, floor, ceil, sqrt, rsqrt
    exp, log, log2, log1p = exp, log, log2, log1p
    erf, erfc, tanh, sigmoid = erf, erfc, tanh, sigmoid
