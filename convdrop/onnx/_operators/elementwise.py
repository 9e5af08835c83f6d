"""Arithmetic, comparisons, logic and casts."""

import operator as python
from collections.abc import Callable
from functools import reduce
from math import inf
from typing import Any

from convdrop._core.dtypes import float64, int64
from convdrop._functions import arithmetic, logic, rounding, transcendental, unary
from convdrop._functions.arithmetic import where
from convdrop._ops import arithmetic as ops
from convdrop._tensor import Tensor
from convdrop.onnx._operators.checks import chosen
from convdrop.onnx._operators.table import operator
from convdrop.onnx._types import HALVES, HELD_IN, rounded

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(unary, name.lower()) for name in ("Abs", "Ceil", "Floor", "Neg", "Reciprocal", "Round", "Sign")},
    **{name: getattr(unary, name.lower()) for name in ("Erf", "Exp", "Log", "Log1p", "Sqrt")},
    **{name: getattr(transcendental, name.lower()) for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: getattr(transcendental, name.lower()) for name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1")},
    "IsNaN": logic.isnan,
    "Not": logic.invert,
    "BitwiseNot": logic.invert,
}
_BINARY: dict[str, Callable[[Tensor, Any], Any]] = {
    # The schema has already checked the types, which is most of a small call.
    "Add": ops.add,
    "Sub": ops.sub,
    "Mul": ops.mul,
    "Equal": logic.eq,
    "Less": logic.lt,
    "LessOrEqual": logic.le,
    "Greater": logic.gt,
    "GreaterOrEqual": logic.ge,
    **dict.fromkeys(["And", "BitwiseAnd"], python.and_),
    **dict.fromkeys(["Or", "BitwiseOr"], python.or_),
    **dict.fromkeys(["Xor", "BitwiseXor"], python.xor),
}
_VARIADIC = {"Sum": arithmetic.add, "Max": arithmetic.maximum, "Min": arithmetic.minimum}


def _add_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    operator(name)(lambda x: function(x))


def _add_binary(name: str, function: Callable[[Tensor, Any], Tensor]) -> None:
    operator(name, literals=["b"])(lambda a, b: function(a, b))


def _add_variadic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    operator(name)(lambda *operands: reduce(function, operands))


for _add, _functions in ((_add_unary, _UNARY), (_add_binary, _BINARY), (_add_variadic, _VARIADIC)):
    for _entry in _functions.items():
        _add(*_entry)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return reduce(arithmetic.add, operands) / len(operands)


@operator("Div", literals=["b"])
def div(a: Tensor, b: Tensor | float) -> Tensor:
    """Integers are rounded towards zero."""
    if a.is_floating_point():
        return a / b
    floored = a // b
    return floored + ((floored < 0) & (floored * b != a))


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not chosen("fmod", fmod, [0, 1]):
        return a % b
    return rounding.fmod(a, b) if a.is_floating_point() else a - div(a, b) * b


@operator("Pow", literals=["exponent"])
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if base.is_floating_point():
        return base ** (exponent.to(base.dtype) if isinstance(exponent, Tensor) else exponent)
    if not isinstance(exponent, Tensor):
        exponent = base.new_full((), exponent, dtype=float64 if isinstance(exponent, float) else int64)
    wide = (base.to(float64) ** exponent.to(float64)).to(int64)
    # Whole powers are made by squaring, since float64 lacks bits for the largest.
    whole, exact, square = exponent.to(int64), base.new_ones(()), base
    for bit in range(6):
        exact, square = where(whole & (1 << bit) != 0, exact * square, exact), square * square
    return where((exponent == whole) & (whole >= 0) & (whole < 64), exact, wide)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == -inf) & bool(detect_negative)) | ((x == inf) & bool(detect_positive))


@operator("Where", only_moves=True)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@operator("Clip", literals=["min", "max"], only_moves=True)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    min, max = (each.squeeze() if isinstance(each, Tensor) and each.ndim else each for each in (min, max))
    return x if min is None and max is None else arithmetic.clamp(x, min, max)


@operator("CastLike", ignored=["saturate", "round_mode"])
@operator("Cast", ignored=["to", "saturate", "round_mode"])
def cast(x: Tensor, *, input_type: int, output_type: int) -> Tensor:
    """A 16-bit float is rounded as it is made, and again before it becomes another type."""
    if input_type != output_type:
        for elem_type in (input_type, output_type):
            x = rounded(x, elem_type) if elem_type in HALVES else x
    return x.to(HELD_IN[output_type])
